"""Moved."""

from volery.messages.overview import LINK_LASTS_S, AskLink, LoginLink, Secret

__all__ = ["LINK_LASTS_S", "AskLink", "LoginLink", "Secret"]
