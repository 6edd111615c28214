"""A real JupyterLab on loopback, and a headless Chromium to use it as a learner would."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PATIENCE = 400  # seconds: a whole notebook, on a busy machine
SETTINGS = {
    # Draw every cell, on screen or not, and ask the internet for nothing.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


@contextmanager
def chromium():
    """A browser: the one on PATH, else Playwright's own, else None."""
    with sync_playwright() as playwright:
        names = ("chromium", "chromium-browser", "google-chrome")
        candidates = [*names, playwright.chromium.executable_path]
        path = next(filter(None, map(shutil.which, candidates)), None)
        yield path and playwright.chromium.launch(executable_path=path)


@contextmanager
def jupyterlab(folder: Path, home: Path):
    """Serve `folder`, keeping Jupyter's own files in `home`. Yields a notebook's address."""
    for name, values in SETTINGS.items():
        file = home / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    token = secrets.token_hex()
    places = {f"JUPYTER_{n.upper()}_DIR": str(home / n) for n in ("config", "data", "runtime")}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
    command += ["--LabApp.extension_manager=readonly"]
    with open(home / "server.log", "w") as log:
        environment = os.environ | places | {"JUPYTER_TOKEN": token}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        port = _port(server, home)
        yield lambda notebook: f"http://127.0.0.1:{port}/lab/tree/{notebook}?reset&token={token}"
    finally:
        server.terminate()
        try:
            server.wait(60)
        finally:
            server.kill()


def _port(server, home):
    deadline = time.monotonic() + PATIENCE
    while server.poll() is None and time.monotonic() < deadline:
        for file in (home / "runtime").glob("jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)["port"]
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'server.log').read_text()}")


def open_notebook(browser, address):
    page = browser.new_page(viewport={"width": 1400, "height": 1200})
    page.set_default_timeout(PATIENCE * 1000)
    expect.set_options(timeout=60_000)
    page.goto(address)
    wait_for_kernel(page)
    return page


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )


def command(page, name):
    """Do what the menu entry does, and wait until it is done."""
    page.evaluate("name => window.jupyterapp.commands.execute(name).then(() => null)", name)


def run_all(page):
    command(page, "notebook:clear-all-cell-outputs")
    command(page, "notebook:run-all-cells")
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    errors = [out for cell in cells for out in cell.get("outputs", ()) if "traceback" in out]
    assert not errors, errors
