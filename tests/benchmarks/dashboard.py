"""How quick the page is beside a long queue, and what a viewer costs the cluster."""

import statistics

from benchmarks.timing import scratch_and_broker, seconds
from support.browser import chromium
from support.cluster import running_cluster
from support.web import dashboard

JOBS = 10_000
TASKS = 3000
ROUNDS = 5
_WATCH_TASKS = """window.longest = 0; let last = performance.now();
setInterval(() => { const now = performance.now(); longest = Math.max(longest, now - last); last = now; }, 10);"""


def shown(page, selector, text):
    found = "([selector, text]) => document.querySelector(selector)?.textContent.includes(text)"
    page.wait_for_function(found, arg=[selector, str(text)])


def report(what, actions):
    times = sorted(1000 * seconds(action) for action in actions)
    print(f"{what:<44}{statistics.median(times):6.0f} ms, at most {times[-1]:.0f}")


def responsiveness(client, page, url):
    ids = client.submit_many([["true"]] * JOBS, nodelist=["drained"])

    def load():
        page.goto("about:blank")
        page.goto(url)
        shown(page, "#jobs", ids[-1])

    def follow(link, selector, text):
        page.evaluate("text => [...document.links].find((link) => link.textContent === text).click()", str(link))
        shown(page, selector, text)

    def search(number):
        page.get_by_placeholder("name").fill(f"new{number}")
        shown(page, "#jobs tbody tr", f"new{number}")

    rounds = range(ROUNDS)
    report(f"loading the page, with {JOBS:,} jobs waiting", (load for _ in rounds))
    page.evaluate(_WATCH_TASKS)
    report("opening a job", (lambda at=at: follow(ids[-1 - at], "#job h2", ids[-1 - at]) for at in rounds))
    report("the next page", (lambda at=at: follow("Next page", "#jobs", ids[-26 - 25 * at]) for at in rounds))
    follow("First page", "#jobs", ids[-1])
    submit = lambda at: shown(page, "#jobs", client.submit(["true"], name=f"new{at}", hold=True))  # noqa: E731
    report("from a submit to its row", (lambda at=at: submit(at) for at in rounds))
    report("a search, with 250 ms for typing", (lambda at=at: search(at) for at in rounds))
    page.get_by_placeholder("name").fill("")
    print(f"the page's thread paused for at most {page.evaluate('longest'):.0f} ms")
    print(f"it has {page.locator('*').count()} elements")


def cost(client, page, url):
    rates = {"about:blank": [], url: []}
    for _ in range(3):
        for address, found in rates.items():
            page.goto(address)
            found.append(TASKS / seconds(lambda: client.wait(client.submit(["/bin/true"], array=range(TASKS)))))
    print(
        "tasks a second with no viewer, and with one: {:,.0f} and {:,.0f}".format(
            *map(statistics.median, rates.values())
        )
    )


def main():
    with (
        scratch_and_broker() as (folder, broker),
        running_cluster(folder / "home", broker.url, ["node", "drained"], 64) as cluster,
        dashboard(cluster) as url,
        chromium() as browser,
    ):
        cluster.client.drain("drained")
        page = browser.new_page()
        responsiveness(cluster.client, page, url)
        cost(cluster.client, page, url)


if __name__ == "__main__":
    main()
