"""The page, and the gateway through which it speaks on the bus as whoever is logged in."""
