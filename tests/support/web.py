import httpx


def web_client(url="", timeout=60, **options):
    """It reuses no connection: the server may close an idle one just as a request sets out."""
    once = httpx.Limits(max_keepalive_connections=0)
    return httpx.Client(base_url=url, limits=once, timeout=timeout, trust_env=False, **options)
