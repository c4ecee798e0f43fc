"""A real JupyterLab on this machine's loopback address, with settings and files of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[3]
_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--port=0",
    "--expose-app-in-browser",
    "--LabApp.news_url=",
    "--LabApp.extension_manager=readonly",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LanguageServerManager.autodetect=False",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"theme": "JupyterLab Dark"},
}
_UNUSED = ("apputils-extension:splash", "debugger-extension", "extensionmanager-extension")
"""Parts of JupyterLab that only slow its start."""


@contextmanager
def serve(folder):
    """Serves the folder's notebooks, and yields the server's URL and token."""
    home = folder / ".jupyter"
    for plugin, values in _SETTINGS.items():
        path = home / f"lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    unused = {"disabledExtensions": {f"@jupyterlab/{name}": True for name in _UNUSED}}
    (home / "labconfig").mkdir()
    (home / "labconfig/page_config.json").write_text(json.dumps(unused))
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(folders, str(home)) | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "jupyterlab", *_OPTIONS]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while "is running at" not in (home / "log").read_text():
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.1)
        facts = json.loads((home / f"jpserver-{server.pid}.json").read_text())
        yield facts["url"], facts["token"]
    finally:
        server.terminate()
        server.wait()
