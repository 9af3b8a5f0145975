"""gcp-storage-emulator, with what it lacks: preconditions, generations, pages, faults and latency.

The rules are those of Google's pages "Request preconditions" and "Objects: list".
"""

import json
import logging
import os
import re
import threading
import time
from functools import partial
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from urllib.parse import unquote

from gcp_storage_emulator import server as plain
from gcp_storage_emulator.handlers import buckets
from gcp_storage_emulator.storage import Storage

REAL_BUCKET = os.environ.get("STEPSTONE_TEST_BUCKET")
PAGE = 40
LOSE_ANSWER = "carry the request out, and then answer 503"
HANG = "say nothing for a minute, and then answer 503"


class Emulator:
    """`fault(method, path)` may return a status to answer with, `LOSE_ANSWER` or `HANG`."""

    def __init__(self):
        logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
        self.lock = threading.Lock()
        self.reset()
        server = _Server(("127.0.0.1", 0), partial(_Handler, self))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, anonymous = f"http://127.0.0.1:{server.server_port}", '{"token": "anon"}'
        self.environment = {
            "STORAGE_EMULATOR_HOST": url,
            "FSSPEC_GCS": anonymous,
            "FSSPEC_GS": anonymous,
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_HTTP_URL": url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        }

    def reset(self):
        self.storage = _Storage(use_memory_fs=True)
        self.fault, self.latency, self.enforces = lambda method, path: None, 0, True
        self.requests, self.open, self.most_open = [], 0, 0

    def new_bucket(self, location="US-CENTRAL1"):
        name = f"bucket-{os.urandom(4).hex()}"
        buckets.create_bucket(name, self.storage)
        self.storage.buckets[name]["location"] = location
        return f"gs://{name}"


class _Storage(Storage):
    def _write_config_to_file(self):
        """It would serialise its whole index after each write."""

    def delete_file(self, bucket_name, file_name):
        self.get_file_obj(bucket_name, file_name)
        self._hard_delete_file(bucket_name, file_name)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""


class _Handler(plain.RequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, emulator, *arguments):
        self.emulator = emulator
        super().__init__(None, *arguments)

    def serve(self):
        emulator, request, response = self.emulator, plain.Request(self, self.command), plain.Response(self)
        _read_body(request, self)
        target = _upload_name(request) or unquote(request.path)
        with emulator.lock:
            emulator.requests.append((self.command, target))
            emulator.open += 1
            emulator.most_open = max(emulator.most_open, emulator.open)
            fault = emulator.fault(self.command, target)
        time.sleep(60 if fault == HANG else emulator.latency)
        fault = 503 if fault == HANG else fault
        with emulator.lock:
            emulator.open -= 1
            if fault in (None, LOSE_ANSWER):
                self.carry_out(request, response, emulator.storage)
        if fault:
            _refuse(response, 503 if fault == LOSE_ANSWER else fault)
        response.close()

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

    def carry_out(self, request, response, storage):
        if layout := re.fullmatch(r".*/b/([^/]+)/storageLayout", request.path):
            return response.json({"bucket": layout[1], "location": storage.buckets[layout[1]]["location"]})
        match, handlers = next((m, h) for rule, h in plain.HANDLERS if (m := re.fullmatch(rule, request.path)))
        request.set_match(match)
        name = _upload_name(request) or request.params.get("object_id")
        current = storage.objects.get(request.params.get("bucket_name"), {}).get(name)
        generation = current["generation"] if current else "0"
        wanted = request.query.get("ifGenerationMatch", [generation])[0]
        if self.emulator.enforces and wanted != generation and (current or self.command != "GET"):
            return _refuse(response, 412)
        handlers[self.command](request, response, storage)
        if response.status == HTTPStatus.NOT_FOUND:
            return _refuse(response, 404)
        if self.command == "GET" and current:
            response["x-goog-generation"], response["x-goog-metageneration"] = generation, "1"
        elif self.command == "GET" and request.path.endswith("/o"):
            response.json(_page(json.loads(response._content), request.query.get("pageToken", [""])[0]))
        return None


def _read_body(request, handler):
    """The emulator parses uploads as mail, and so drops a carriage return at the end of a file that gcsfs sends."""
    if boundary := handler.headers.get_boundary() if "uploadType" in request.query else None:
        body = plain._read_raw_data(handler)
        newline = b"\r\n" if body.partition(b"\n")[0].endswith(b"\r") else b"\n"
        meta, content = (part.split(2 * newline, 1)[1] for part in body.split(newline + f"--{boundary}".encode())[:2])
        request._data = {"meta": json.loads(meta), "content": content, "content-type": "application/octet-stream"}
    return request.data


def _upload_name(request):
    if "uploadType" not in request.query:
        return None
    data = request.data if isinstance(request.data, dict) else {}
    return request.query.get("name", [None])[0] or data.get("meta", data).get("name")


def _page(listing, after):
    names = sorted(
        name for name in (*listing["prefixes"], *(item["name"] for item in listing["items"])) if name > after
    )
    page = {
        "kind": listing["kind"],
        "prefixes": [name for name in listing["prefixes"] if name in names[:PAGE]],
        "items": [item for item in listing["items"] if item["name"] in names[:PAGE]],
        "nextPageToken": names[PAGE:] and names[PAGE - 1],
    }
    return {key: value for key, value in page.items() if value}


def _refuse(response, status):
    response.status = HTTPStatus(status)
    response.json({"error": {"code": status, "message": response.status.phrase}})
