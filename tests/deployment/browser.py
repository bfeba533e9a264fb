"""The requests that the dashboard's page makes, from outside its container."""

from tests.support.web import web_client


def nodes_on_the_page(link):
    """Their names, after a login by what `volery dashboard` printed."""
    url, _, ticket = link.strip().partition("/#ticket=")
    with web_client(url) as page:
        assert "<title>" in page.get("/").raise_for_status().text
        assert page.post("/api/nodes", json={}).status_code == 401
        login = page.post("/redeem", json={"ticket": ticket}).raise_for_status().json()
        reply = page.post("/api/nodes", json={}, headers={"volery-session": login["session"]})
        return sorted(node["name"] for node in reply.raise_for_status().json()["nodes"])
