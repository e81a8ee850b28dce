"""The dashboard in headless Chromium, against a live cluster."""

import re

import pytest
from playwright.sync_api import expect

from support import topologies
from support.browser import chromium
from support.cluster import Cluster, running_cluster
from support.web import dashboard

RED = "rgb(204, 34, 34)"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("home")) as running:
        yield running


@pytest.fixture(scope="module")
def url(shared_cluster):
    with dashboard(shared_cluster) as address:
        yield address


@pytest.fixture
def page(browser, url):
    """It is loaded once, asks no other server for anything, and has no error."""
    faults, loads = [], []
    with browser.new_page(color_scheme="light") as opened:
        opened.on("pageerror", faults.append)
        opened.on("dialog", faults.append)
        opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
        opened.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        opened.on("load", loads.append)
        opened.goto(url)
        expect(opened.locator("#nodes")).to_contain_text("node2")
        yield opened
    assert (faults, len(loads)) == ([], 1)


def row_of(page, job):
    return page.locator("#jobs tr", has=page.get_by_role("link", name=str(job), exact=True))


def test_a_job_appears_waits_runs_and_finishes(cluster, page, tmp_path):
    job = cluster.submit("-H", "-n", 3, "sh", "-c", f"until [ -e {tmp_path}/gate ]; do sleep 0.05; done")
    expect(row_of(page, job)).to_contain_text(re.compile("pending.*has held it"))
    row_of(page, job).get_by_role("link").click()
    cluster.client.release(job)
    expect(row_of(page, job)).to_contain_text("running")
    expect(page.locator("#nodes")).to_contain_text("3/4 CPUs")
    (tmp_path / "gate").touch()
    expect(row_of(page, job)).to_contain_text("completed")
    expect(page.locator("#job .key")).to_have_text([re.compile("held"), re.compile("running")])
    expect(page.locator("#job .events b")).to_have_text(["job.submitted", "job.released", "job.started", "job.ended"])


def test_a_failed_device_turns_red_with_its_reason(cluster, page, tmp_path):
    topology = topologies.running(cluster, tmp_path, *topologies.pipeline())
    expect(page.locator(".box.good")).to_have_count(3)
    expect(page.locator(".edge")).to_have_count(2)
    topology.set({"delay": "<b>soon</b>"}, select="worker_1")
    expect(page.locator(".box.bad .title")).to_have_text("worker ×2")  # noqa: RUF001
    expect(page.locator(".device.bad")).to_have_css("fill", RED)
    expect(page.locator(".faults")).to_contain_text(re.compile("worker_1 on node.*ValueError.*<b>soon</b>", re.DOTALL))
    expect(page.locator("#problems")).to_contain_text("worker_1")


def test_users_text_stays_text(cluster, page):
    text = "<script>alert(1)</script><img src=x onerror=alert(2)>"
    job = cluster.submit("-J", text, "sh", "-c", 'echo "$0" >&2; exit 1', text)
    cluster.client.drain("node2", text)
    row_of(page, job).get_by_role("link").click()
    for place in ("#jobs", "#nodes", "#job .heading", "#job code", "#job pre"):
        expect(page.locator(place)).to_contain_text(text)
    expect(page.locator("#events")).to_contain_text("node.drain_set node2")
    cluster.client.resume("node2")
    assert page.locator("body script, body img").count() == 0


def test_a_page_without_the_token_is_refused(browser, url):
    with browser.new_page() as page:
        assert page.goto(url.rsplit("/", 2)[0]).status == 403


def test_an_outage_shows_and_the_page_recovers(browser, tmp_path):
    with Cluster(tmp_path / "home") as cluster, browser.new_page() as page:
        with dashboard(cluster) as url:
            page.goto(url)
            expect(page.locator("#daemons")).to_contain_text("manager leader")
            cluster.ok("local", "stop")
            expect(page.locator("#problems")).to_contain_text("cannot reach the gateway")
            expect(row_of(page, cluster.submit("true"))).to_contain_text("completed")
            expect(page.locator("#link")).to_have_text("live")
        expect(page.locator("#problems")).to_contain_text("no connection to `cplane dashboard`")


def test_a_long_queue_is_paged_and_searched(shared_cluster, page):
    needle = shared_cluster.client.submit(["true"], name="needle", hold=True)
    ids = shared_cluster.client.submit_many([["true"]] * 1_099, hold=True)
    expect(page.locator("#totals")).to_contain_text("Waiting1,100")
    expect(page.locator("#jobs tbody tr").first).to_contain_text(str(ids[-1]))
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#jobs tbody tr").first).to_contain_text(str(ids[-26]))
    assert page.locator("*").count() < 2000
    page.get_by_placeholder("name").fill("need")
    expect(page.locator("#jobs tbody tr")).to_have_text([re.compile(f"^{needle}needle")])
