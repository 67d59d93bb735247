"""Runs the ComfyUI in the working directory, behind the replica's key.

Usage: launch.py WEIGHTS VOLUMES [ComfyUI's arguments]
"""

import asyncio
import contextlib
import hmac
import json
import os
import runpy
import shutil
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from aiohttp import web

MOST_KEPT_BYTES = 2 << 30
# A file that was given no folder is looked for as one of these.
MAIN_FOLDERS = ["checkpoints", "diffusion_models"]
USUAL_FOLDERS = [
    *MAIN_FOLDERS,
    *"clip_vision controlnet embeddings loras model_patches style_models text_encoders upscale_models vae".split(),
]
ALIASES = {"unet": "diffusion_models", "clip": "text_encoders", "t2i_adapter": "controlnet"}
NO_MODELS = {"custom_nodes", "base_path", "is_default", "lost+found"}


def entries(folder):
    return sorted(folder.iterdir()) if folder.is_dir() else []


def extract(archive, into):
    # A tar file that holds a zip file can pass for one, so tar is asked first.
    if tarfile.is_tarfile(archive):
        if not hasattr(tarfile, "data_filter"):
            raise ValueError("this Python is too old to unpack a tar archive safely: use a zip archive")
        with tarfile.open(archive) as opened:
            opened.extractall(into, filter="data")
    elif zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(into)
    else:
        raise ValueError("it is neither a tar nor a zip archive")


def unpack_nodes(archives, scratch):
    nodes = scratch / "custom_nodes"
    nodes.mkdir()
    for archive in entries(archives):
        into = Path(tempfile.mkdtemp(dir=scratch))
        try:
            extract(archive, into)
            # A repository's archive has everything in one folder.
            packages = [into] if (into / "__init__.py").is_file() else [each.parent for each in into.glob("*/__init__.py")]
            if len(packages) != 1:
                raise ValueError("it needs an __init__.py at its top, or in one folder there")
            packages[0].rename(nodes / archive.name)
        except (ValueError, OSError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
            sys.exit(f"weft: cannot unpack the custom node {archive.name}: {error}")
    return nodes


def search_paths(weights, volumes, nodes):
    paths = {name: [] for name in USUAL_FOLDERS}
    for folder in entries(weights):
        if folder.is_dir() and folder.name not in NO_MODELS:
            paths.setdefault(ALIASES.get(folder.name, folder.name), []).append(folder)
    for name in MAIN_FOLDERS:
        paths[name].append(weights)
    lines = {name: "\n".join(str(each) for each in [*found, volumes] if each.is_dir()) for name, found in paths.items()}
    # As defaults, they come before a file of the same name in the image.
    return {"weft_models": {"is_default": True, **lines}, "weft_nodes": {"custom_nodes": str(nodes)}}


def sweep(results, job=None):
    """Removes the files of `job`, and the oldest of those that nobody has collected."""
    room = min(MOST_KEPT_BYTES, shutil.disk_usage(results).total // 4)
    files = []
    for folder, _, names in os.walk(results):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                if job and path.name.startswith(job):
                    path.unlink()
                else:
                    files.append((path.lstat(), path))
    for found, path in sorted(files, key=lambda file: -file[0].st_mtime):
        room -= found.st_size
        if room < 0:
            path.unlink(missing_ok=True)


def guard_servers(key, results):
    """Not a custom node, since ComfyUI goes on without one that is disabled or fails to load."""
    expected = f"Bearer {key}".encode()

    @web.middleware
    async def guard(request, handler):
        if request.path == "/weft/health":
            return web.Response(text="ok")
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), expected):
            return web.json_response({"error": "this replica needs its key"}, status=401)
        if (request.method, request.path) == ("DELETE", "/weft/results"):
            await asyncio.to_thread(sweep, results, request.query.get("job"))
            return web.Response(status=204)
        if (request.method, request.path) == ("POST", "/prompt"):
            await asyncio.to_thread(sweep, results)
        return await handler(request)

    unguarded = web.AppRunner.__init__

    def guarded(runner, app, *args, **options):
        if guard not in app.middlewares:
            app.middlewares.insert(0, guard)
        unguarded(runner, app, *args, **options)

    web.AppRunner.__init__ = guarded


def main():
    weights, volumes = map(Path, sys.argv[1:3])
    key = os.environ.pop("WEFT_ENGINE_KEY", "")
    if not key:
        sys.exit("weft: WEFT_ENGINE_KEY is not set, and ComfyUI is not started without a key")
    program = Path("main.py").resolve()
    if not program.is_file():
        sys.exit(f"weft: there is no {program}: set the profile's workdir to ComfyUI's folder")

    scratch = Path(tempfile.mkdtemp(prefix="weft-comfyui-"))
    results = scratch / "results"
    (results / "output").mkdir(parents=True)
    config = scratch / "extra_model_paths.yaml"
    paths = search_paths(weights, volumes, unpack_nodes(weights / "custom_nodes", scratch))
    config.write_text(json.dumps(paths, ensure_ascii=False), encoding="utf-8")
    guard_servers(key, results)

    folders = ["--output-directory", str(results / "output"), "--temp-directory", str(results)]
    sys.argv = [str(program), "--extra-model-paths-config", str(config), *folders, *sys.argv[3:]]
    sys.path.insert(0, str(program.parent))
    runpy.run_path(str(program), run_name="__main__")


if __name__ == "__main__":
    main()
