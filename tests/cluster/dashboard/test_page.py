"""The page in headless Chromium, on a real cluster. Each test leaves the cluster healthy."""

import base64
import contextlib
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium
from tests.support.cluster import Cluster
from tests.support.dashboard import link_for, start_dashboard, url_of
from tests.support.waiting import eventually
from volery.transport.home import Credential

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")

PATIENCE_MS = 90_000
MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("site")) as cluster:
        cluster.start_control_plane_as_one()
        cluster.start("topology")
        cluster.start_nodes("a", "b", cpus=2)
        start_dashboard(cluster)
        eventually(lambda: len(cluster.client.topology().hosts) == 2)
        yield cluster


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        (page := browser.new_page()).set_default_timeout(PATIENCE_MS)
        yield page


@pytest.fixture
def page(site, tab):
    """Yield the login page. No script may fail, break the content policy or ask another host."""
    faults = []

    def on_console(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith(url_of(site)):
            faults.append(request.url)

    listeners = {
        "console": on_console,
        "request": on_request,
        "pageerror": lambda e: faults.append(e),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(url_of(site))
    yield tab
    print(tab.locator("body").inner_text())
    tab.evaluate("localStorage.clear()")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults


def log_in(page, credential):
    page.fill("[name=user]", credential.user)
    page.fill("[name=password]", credential.password)
    page.keyboard.press("Enter")
    expect(page.locator(".me")).to_contain_text(credential.user)


def go(page, place):
    """Navigate as a link does, with no reload."""
    page.evaluate("place => location.hash = `#/${place}`", place)


def row(page, text):
    return page.locator("tbody tr", has=page.get_by_role("link", name=text, exact=True))


def press(page, button):
    page.get_by_role("button", name=button, exact=True).press("Enter")


def until_exists(file):
    return f"until [ -e {file} ]; do sleep 0.2; done"


@pytest.mark.slow
def test_a_job_is_watched_to_its_end_and_a_killed_node_shows(site, page, tmp_path):
    page.goto(link_for(site))
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.evaluate("window.isFirstLoad = true")
    script = f"echo begun; {until_exists(tmp_path / 'go')}; echo finished"
    job = site.client.submit(["sh", "-c", script], name="watched")

    expect(row(page, f"#{job} watched").locator(".badge")).to_have_text("running")
    page.get_by_role("link", name="watched").click()
    expect(page.get_by_role("log")).to_contain_text("begun")
    (tmp_path / "go").touch()
    expect(page.get_by_role("log")).to_contain_text("finished")
    expect(page.locator(".title .badge")).to_have_text("completed")

    moved = site.client.submit(["sleep", "600"], name="moved")
    victim = site.running_on(moved)
    page.get_by_role("link", name="Nodes", exact=True).click()
    expect(row(page, victim)).to_contain_text("1 of 2")
    site.kill_node(victim)

    expect(row(page, victim).locator(".badge")).to_have_text("failed")
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("list", name="Alerts")).to_contain_text(f"node {victim} has failed")
    go(page, "topology")
    expect(page.locator(".grid .unreachable")).to_be_attached()
    go(page, f"jobs/{moved}")
    expect(page.locator(".timeline li", has=page.locator(".bar.bad")).first).to_contain_text(victim)
    expect(page.locator(".timeline .bar.active")).to_have_count(1)
    assert page.evaluate("window.isFirstLoad")

    site.client.cancel(moved)
    site[victim].start()
    go(page, "nodes")
    expect(row(page, victim).locator(".badge")).to_have_text("available")


def test_jobs_and_nodes_are_controlled_by_keyboard(site, page):
    log_in(page, site.credential)
    go(page, "nodes/a")
    press(page, "Drain")
    page.keyboard.type("new fan\n")
    expect(page.locator(".reason")).to_have_text("New fan")

    job = site.client.submit(["sleep", "600"], name="needle", nodes=2)
    child = site.client.submit(["true"], name="haystack", after_any=[job])
    go(page, "jobs")
    expect(row(page, f"#{child} haystack")).to_contain_text(f"waiting for job {job}")
    page.keyboard.type("/NEEDLE")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="needle").press("Enter")
    expect(page.locator(".cause", has_text="Out of service").get_by_role("link")).to_have_text("a")
    expect(page.locator(".card", has_text="Needed by")).to_contain_text("haystack")

    press(page, "Cancel job")
    press(page, "Cancel the job")
    expect(page.locator(".title .badge")).to_have_text("cancelled")
    press(page, "Retry")
    expect(page.locator(".title .badge")).to_have_text("queued")
    go(page, "nodes/a")
    press(page, "Resume")
    expect(page.get_by_role("table", name="Running work")).to_contain_text("needle")
    site.client.cancel(job)


@pytest.mark.slow
def test_each_attempts_output_can_be_read_and_a_retry_is_followed(site, page):
    job = site.client.submit(["sh", "-c", "echo try $VOLERY_ATTEMPT; exit 1"])
    log_in(page, site.credential)
    go(page, f"jobs/{job}")
    lines = page.locator(".output .stdout")
    expect(lines).to_have_text(["try 1"])

    press(page, "Retry")
    expect(lines).to_have_text(["try 1", "try 2"])
    page.get_by_role("link", name="attempt 1").press("Enter")

    expect(page.locator(".card", has_text="Output").locator("header")).not_to_contain_text("live")
    expect(lines).to_have_text(["try 1"])


@pytest.mark.slow
def test_a_chosen_job_highlights_its_host_on_the_map(site, page):
    job = site.client.submit(["sleep", "600"], name="lit")
    host = site.running_on(job)
    log_in(page, site.credential)
    go(page, "topology")

    page.locator(".choice", has_text="lit").press("Enter")
    page.get_by_role("application").press("ArrowRight")

    expect(page.locator(".labels.rows .marked")).to_have_text([host])
    expect(page.locator(".readout")).to_contain_text(re.compile(r"\d\s[µm]s.*measured"))
    site.client.cancel(job)
    page.locator(".dendrogram a").press("Enter")
    expect(page.get_by_role("link", name="Show all hosts")).to_be_visible()
    page.get_by_role("application").press("Escape")
    expect(page.get_by_role("link", name="Show all hosts")).to_have_count(0)
    page.get_by_role("searchbox").fill("no such name")
    expect(page.locator("aside")).to_contain_text("No job matches")


@pytest.mark.slow
def test_each_source_of_a_round_trip_has_its_own_look(page):
    looks = page.evaluate(
        """async () => {
            const { cells } = await import("./parts/cells.js");
            const axis = { bands: [{}] };
            const cell = (rtt, measured, unreachable, unknown) => cells({
                rows: axis, columns: axis, pairs: [1], rtt_us: [rtt],
                measured: [measured], unreachable: [unreachable], unknown: [unknown],
            }).map((path) => path.props.class);
            return [cell(50, 1, 0, 0), cell(50, 0, 0, 0), cell(null, 0, 1, 0), cell(null, 0, 0, 1)];
        }"""
    )

    assert looks == [
        ["fill step-0"],
        ["fill step-0", "mark estimated"],
        ["fill cut", "mark unreachable"],
        ["mark unknown"],
    ]


@pytest.mark.slow
def test_names_and_output_stay_text_and_stay_private(site, page):
    job = site.client.submit(
        ["printf", MARKUP + r"\n\033[31m50%%\r100%%\n"], name=MARKUP + "\u202e"
    )
    log_in(page, site.credential)
    go(page, f"jobs/{job}")

    expect(page.locator("h1")).to_have_text(rf"{job} {MARKUP}\u202e")
    expect(page.locator(".output div")).to_have_text([MARKUP, "100%"])
    expect(page.locator("main img")).to_have_count(0)

    file = site.add_user("ci")
    eventually(lambda: site.cli("jobs", env=site.as_user("ci")).returncode == 0)
    press(page, "Log out")
    log_in(page, Credential.read(file))
    expect(page.locator("h1")).to_have_text(f"{job} private")
    expect(page.locator("main")).not_to_contain_text("onerror")
    go(page, "nodes/a")
    expect(page.locator(".load")).to_be_visible()
    expect(page.locator("main button")).to_have_count(0)

    site.start("revoking", "user", "revoke", "ci")
    expect(page.locator("h1")).to_have_text("Log in to Volery")


@pytest.mark.slow
def test_a_credential_file_logs_in_if_it_is_utf8(site, page):
    def choose(content):
        file = {"name": "client.json", "mimeType": "application/json", "buffer": content}
        page.set_input_files("[type=file]", file)

    choose(b"{}")
    expect(page.locator(".problem")).to_contain_text("client.json is not a credential")
    page.reload()
    choose(site.credential.as_json().encode("utf-16"))
    expect(page.locator(".problem")).to_contain_text("is not a credential in UTF-8")
    for encoding in "utf-8", "utf-8-sig":
        choose(site.credential.as_json().replace("\n", "\r\n").encode(encoding))
        press(page, "Log out")
        expect(page.locator(".problem")).to_be_empty()


@pytest.mark.slow
def test_dark_follows_the_system_until_it_is_switched(site, page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(re.findall(r"\d+", colour)[0]) < 128

    log_in(page, site.credential)
    seen = [is_dark()]
    page.emulate_media(color_scheme="dark")
    seen.append(is_dark())
    press(page, "Switch between light and dark")
    seen.append(is_dark())
    page.emulate_media(color_scheme="light")

    assert seen == [False, True, False]


@contextlib.contextmanager
def frozen(service):
    service.signal_tree(signal.SIGSTOP)
    try:
        yield
    finally:
        service.signal_tree(signal.SIGCONT)


@pytest.mark.slow
def test_the_page_says_what_is_away_and_keeps_what_it_had(site, page):
    log_in(page, site.credential)
    banner, rows = page.locator(".banner"), page.locator("tbody tr")
    go(page, "topology")
    expect(page.locator(".heatmap")).to_be_visible()
    with frozen(site["topology"]):
        expect(banner).to_contain_text("This view is out of date")
    go(page, "nodes")
    expect(rows).to_have_count(2)

    for name, words in ("control", "No scheduler answers"), ("bus", "The bus does not answer"):
        with frozen(site[name]):
            expect(banner).to_contain_text(words)
            expect(rows).to_have_count(2)
        expect(banner).to_have_count(0)

    assert site["dashboard"].stop() == 0
    expect(banner).to_contain_text("The dashboard does not answer")
    start_dashboard(site)
    expect(page.locator(".problem")).to_have_text("Your session has ended.")


@pytest.mark.slow
def test_output_is_put_together_from_any_pieces_within_bounds(page):
    def lines(*pieces):
        chunks = [
            {
                "attempt": 1,
                "rank": rank,
                "stream": "stdout",
                "data": base64.b64encode(data).decode(),
            }
            for rank, data in pieces
        ]
        return page.evaluate(
            """async (chunks) => {
                const { Transcript, plainText } = await import("./core/transcript.js");
                const transcript = new Transcript();
                for (const chunk of chunks) transcript.take(chunk);
                return transcript.lines.map(plainText);
            }""",
            chunks,
        )

    assert lines((0, b"caf\xc3"), (1, b"other\n"), (0, b"\xa9\r"), (0, b"\n")) == ["café", "other"]
    assert lines((0, b"1%\r"), (0, b"2%\r")) == ["2%"]
    assert lines((0, b"x" * 1500), (0, b"x" * 1500)) == ["x" * 2000 + "…"]
    assert lines((0, b"".join(b"%d\n" % n for n in range(1200)))) == [*map(str, range(200, 1200))]
