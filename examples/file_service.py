"""A web service that streams uploads into a bucket and downloads out of it, and hands out links.

python examples/file_service.py s3://bucket/files
curl -T report.pdf localhost:8080/files/report.pdf

It has no login, so it listens on loopback only.
"""

import sys
from urllib.parse import quote

from aiohttp import web

from tfenv import Env, errors

CHUNK_BYTES = 1 << 18
STATUS_OF_ERROR = {
    errors.NotFoundError: web.HTTPNotFound,
    errors.InvalidArgumentError: web.HTTPBadRequest,
    errors.FailedPreconditionError: web.HTTPConflict,
}


@web.middleware
async def errors_as_statuses(request, handler):
    try:
        return await handler(request)
    except tuple(STATUS_OF_ERROR) as error:
        status = next(STATUS_OF_ERROR[kind] for kind in STATUS_OF_ERROR if isinstance(error, kind))
        raise status(text=error.strerror) from error


def make_app(env, folder):
    aio, routes = env.aio, web.RouteTableDef()

    def url_of(request):
        return f"{folder}/{request.match_info['name']}"  # A store refuses a name with `..`.

    @routes.put("/files/{name:.+}")
    async def upload(request):
        name = quote(request.match_info["name"].rpartition("/")[2])
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
        options = {"content_type": request.content_type, "headers": headers}
        # If the client hangs up, the block fails. The old object stays, and no parts do.
        async with aio.open(url_of(request), "wb", **options) as file:
            async for chunk in request.content.iter_chunked(CHUNK_BYTES):
                await file.write(chunk)
        return web.Response(status=201)

    @routes.get("/files/{name:.+}")
    async def download(request):
        info = await aio.file_info(url_of(request))
        async with aio.open(info.path, "rb") as file:
            response = web.StreamResponse(headers=info.headers)
            response.headers["Content-Type"] = info.content_type or "application/octet-stream"
            await response.prepare(request)
            while chunk := await file.read(CHUNK_BYTES):
                await response.write(chunk)
        return response

    @routes.get("/links/{name:.+}")
    async def links(request):
        url = url_of(request)
        made = {way: await aio.signed_url(url, method=way, expires=600) for way in ("GET", "PUT")}
        return web.json_response(made)

    app = web.Application(middlewares=[errors_as_statuses])
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    web.run_app(make_app(Env.default(), sys.argv[1].rstrip("/")), host="127.0.0.1")
