"""Stands in for ComfyUI's main.py: its arguments, search paths, loading of custom nodes and aiohttp server.

An "image" is the JSON of the checkpoint's contents and the workflow's texts.
"""

import argparse
import asyncio
import importlib.util
import json
import os
import sys

from aiohttp import web

parser = argparse.ArgumentParser()
for option in ["--listen", "--port", "--output-directory", "--temp-directory"]:
    parser.add_argument(option)
parser.add_argument("--extra-model-paths-config", nargs="+", action="append")
parser.add_argument("--disable-metadata", action="store_true")
parser.add_argument("--disable-all-custom-nodes", action="store_true")
args = parser.parse_args()

folders = {}
for (path,) in args.extra_model_paths_config:
    with open(path) as file:
        for section in json.load(file).values():
            first = section.pop("is_default", False)
            for name, lines in section.items():
                for line in filter(None, lines.split("\n")):
                    known = folders.setdefault(name, [])
                    known.insert(0 if first else len(known), line)

routes = web.RouteTableDef()
nodes = {}
history = {}


def files_of(kind):
    return {
        os.path.relpath(os.path.join(folder, name), top): os.path.join(folder, name)
        for top in reversed(folders.get(kind, []))
        for folder, _, names in os.walk(top)
        for name in names
    }


@routes.get("/models/{kind}")
async def models(request):
    return web.json_response(sorted(files_of(request.match_info["kind"])))


@routes.get("/object_info")
async def object_info(_):
    return web.json_response({"nodes": nodes, "output": args.output_directory, "key": os.getenv("WEFT_ENGINE_KEY")})


@routes.post("/prompt")
async def prompt(request):
    body = await request.json()
    inputs = [node["inputs"] for node in body["prompt"].values()]
    value = lambda name: next(each[name] for each in inputs if name in each)
    with open(files_of("checkpoints")[value("ckpt_name")]) as file:
        image = {"checkpoint": file.read(), "texts": [each["text"] for each in inputs if "text" in each]}
    names = [f"{value('filename_prefix')}_{index:05}_.png" for index in range(value("batch_size"))]
    for name in names:
        with open(os.path.join(args.output_directory, name), "w") as file:
            json.dump(image, file)
    history[body["prompt_id"]] = {
        "outputs": {"9": {"images": [{"filename": name, "subfolder": "", "type": "output"} for name in names]}},
        "status": {"status_str": "success", "completed": True, "messages": []},
    }
    return web.json_response({"prompt_id": body["prompt_id"], "number": 0, "node_errors": {}})


@routes.get("/history/{id}")
async def get_history(request):
    return web.json_response({id: entry for id, entry in history.items() if id == request.match_info["id"]})


@routes.post("/history")
async def forget(request):
    for id in (await request.json())["delete"]:
        del history[id]
    return web.Response()


@routes.get("/view")
async def view(request):
    return web.FileResponse(os.path.join(args.output_directory, request.query["filename"]))


def load_custom_nodes():
    for folder in folders["custom_nodes"]:
        for name in os.listdir(folder):
            path = os.path.join(folder, name)
            spec = importlib.util.spec_from_file_location(path.replace(".", "_x_"), os.path.join(path, "__init__.py"))
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            nodes[name] = list(module.NODE_CLASS_MAPPINGS)


@web.middleware
async def answer_preflight(request, handler):
    return web.Response() if request.method == "OPTIONS" else await handler(request)


async def serve():
    app = web.Application(middlewares=[answer_preflight])
    internal = web.Application()
    internal.add_routes([web.get("/logs", object_info)])
    app.add_subapp("/internal", internal)
    app.add_routes([*routes, web.static("/", os.path.dirname(__file__))])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, args.listen, int(args.port)).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    if not args.disable_all_custom_nodes:
        load_custom_nodes()
    asyncio.run(serve())
