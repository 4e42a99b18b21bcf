"""Seeded runs of the same boto3 calls, on the endpoint and on MinIO."""

import random

from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.servers import s3_client, unique_name
from tfenv.testing import FakeEnv

# MinIO keeps objects as files, so here no key is the directory of another.
KEYS = ["a", "b b", "c+é", "d/a", "d/b&<", "d/e/a", "d/e/b", "f/a"]
PREFIXES = ["", "", "d", "d/", "d/e", "d/e/", "x"]
LARGE = bytes(5 << 20)
OBJECT = "ETag ContentLength ContentRange ContentType CacheControl Metadata Body TagCount"
LISTING = "Contents CommonPrefixes IsTruncated KeyCount Prefix Delimiter"
# These are the fields that count, in the reply and in the lists inside it.
INNER = ("Key", "Size", "ETag", "Prefix", "PartNumber", "Value", "Code")


def plain(value):
    if hasattr(value, "read"):
        return value.read()
    if isinstance(value, list):
        return [plain(each) for each in value]
    if isinstance(value, dict) and value.keys() & set(INNER):
        return {name: value[name] for name in INNER if name in value}
    return value


class Machine:
    """Each rule returns a method, its arguments, and the fields of its reply to compare."""

    def __init__(self, seed, clients):
        self.rng, self.clients, self.bucket = random.Random(seed), clients, unique_name()
        self.uploads = []  # Each has its key, its id on each server, and the ETags of its parts.
        self.etags = {}
        for client in clients:
            client.create_bucket(Bucket=self.bucket)

    def maybe(self, chance=0.3, **choices):
        return {k: self.rng.choice(v) for k, v in choices.items() if self.rng.random() < chance}

    def key(self):
        return self.rng.choice(KEYS)

    def tags_for(self, key):
        return [self.etags.get(key, '"0"'), '"0"']

    def attributes(self):
        more = self.maybe(Metadata=[{"k": "v"}, {"l": "1"}], CacheControl=["no-cache"])
        return {"ContentType": self.rng.choice(["text/csv", "a/b"]), **more}

    def put(self):
        key, body = self.key(), self.rng.randbytes(self.rng.choice([0, 1, 10, 10]))
        condition = self.maybe(0.2, IfNoneMatch=["*"]) or self.maybe(IfMatch=self.tags_for(key))
        more = self.maybe(Tagging=["k=v", "k=v&l="], ChecksumAlgorithm=["SHA1", "SHA256"])
        arguments = {"Key": key, "Body": body, **condition, **more, **self.attributes()}
        return "put_object", arguments, "ETag ChecksumCRC32 ChecksumSHA1 ChecksumSHA256"

    def get(self):
        key, spans = self.key(), ["0-0", "2-", "-3", "3-99", "10-", "-99", "0-"]
        more = self.maybe(0.5, Range=[f"bytes={span}" for span in spans])
        more = more or self.maybe(IfMatch=self.tags_for(key), IfNoneMatch=self.tags_for(key))
        return self.rng.choice(["get_object", "head_object"]), {"Key": key, **more}, OBJECT

    def copy(self):
        source = self.key()
        more = self.maybe(CopySourceIfMatch=self.tags_for(source))
        if self.rng.random() < 0.4:
            more |= {"MetadataDirective": "REPLACE", **self.attributes()}
        arguments = {"Key": self.key(), "CopySource": {"Bucket": self.bucket, "Key": source}}
        return "copy_object", arguments | more, "CopyObjectResult"

    def delete(self):
        if self.rng.random() < 0.6:
            return "delete_object", {"Key": self.key()}, ""
        objects = [{"Key": key} for key in self.rng.sample(KEYS, 2)]
        request = {"Objects": objects, **self.maybe(Quiet=[True])}
        return "delete_objects", {"Delete": request}, "Deleted Errors"

    def listing(self):
        method, start = self.rng.choice(
            [("list_objects_v2", "StartAfter"), ("list_objects", "Marker")]
        )
        arguments = {"Prefix": self.rng.choice(PREFIXES), **self.maybe(0.6, Delimiter="//e")}
        arguments |= self.maybe(
            **{start: [k for k in KEYS if k.startswith(arguments["Prefix"])] or ["x"]}
        )
        # With any delimiter but a slash, MinIO can give the same token for ever.
        paging = {} if arguments.get("Delimiter") == "e" else self.maybe(0.6, PageSize=[1, 2, 3])
        return method, arguments | {"PaginationConfig": paging}, LISTING

    def tagging(self):
        method = self.rng.choice(["get", "get", "put", "delete"])
        tags = [{"Key": key, "Value": "v"} for key in self.rng.choice(["k", "kl", "kk"])]
        more = {"Tagging": {"TagSet": tags}} if method == "put" else {}
        return f"{method}_object_tagging", {"Key": self.key(), **more}, "TagSet"

    def multipart(self):
        if not self.uploads or self.rng.random() < 0.15:
            return "create_multipart_upload", {"Key": self.key(), **self.attributes()}, "Key"
        upload = self.rng.choice(self.uploads[-2:])
        address, number = {"Key": upload["key"], "UploadId": upload}, self.rng.randint(1, 3)
        parts = [{"PartNumber": n, "ETag": tag} for n, tag in sorted(upload["parts"].items())]
        unknown = [{"PartNumber": 9, "ETag": '"0"'}]
        listed = self.rng.choice([parts, parts, parts[-1:], unknown]) or unknown
        source = {"CopySource": {"Bucket": self.bucket, "Key": self.key()}, "PartNumber": number}
        body = self.rng.choice([LARGE, b"small"])
        rules = [
            *[("upload_part", {"PartNumber": number, "Body": body}, "ETag")] * 4,
            ("upload_part_copy", source, "CopyPartResult"),
            ("list_parts", self.maybe(MaxParts=[1]), "Parts IsTruncated"),
            ("abort_multipart_upload", {}, ""),
            *[("complete_multipart_upload", {"MultipartUpload": {"Parts": listed}}, "ETag Key")]
            * 2,
        ]
        # Which of two errors comes first, and how long a completion may be repeated, is not stated.
        method, more, fields = self.rng.choice(rules[:4] + rules[5:7] if upload["ended"] else rules)
        return method, address | more, fields

    def bucket_call(self):
        method = self.rng.choice(["head_bucket", "list_multipart_uploads", "get_bucket_versioning"])
        # MinIO lists the uploads of one key only.
        return method, {"Prefix": self.key()} if "uploads" in method else {}, "Uploads Status"

    def send(self, side, method, arguments, fields):
        client, arguments = self.clients[side], {"Bucket": self.bucket, **arguments}
        if "UploadId" in arguments:
            arguments["UploadId"] = arguments["UploadId"]["ids"][side]
        try:
            if "PaginationConfig" in arguments:
                pages = list(client.get_paginator(method).paginate(**arguments))
            else:
                pages = [getattr(client, method)(**arguments)]
        except ClientError as error:
            return error.response["Error"]["Code"], None
        shown = [{name: plain(page.get(name)) or None for name in fields.split()} for page in pages]
        for page in shown:
            for name in page.keys() & {"TagSet", "Uploads"}:  # MinIO has them in no set order.
                page[name] = sorted(page[name] or [], key=str)
        return shown, pages[0]

    def step(self):
        rules = [self.put, self.get, self.listing, self.multipart] * 3
        rules += [self.copy, self.delete, self.tagging, self.bucket_call]
        method, arguments, fields = self.rng.choice(rules)()
        (ours, reply), (theirs, other) = (self.send(n, method, arguments, fields) for n in (0, 1))
        if ours != theirs:
            shown = {name: str(value)[:80] for name, value in arguments.items()}
            assert is_minios_own_way(method, arguments, ours, theirs), (method, shown, ours, theirs)
        if other and not reply and method == "put_object":
            self.clients[1].delete_object(Bucket=self.bucket, Key=arguments["Key"])
        if reply and other:
            self.note(method, arguments, reply, other)
        return method, ours if isinstance(ours, str) else "ok"

    def note(self, method, arguments, reply, other):
        if method == "create_multipart_upload":
            ids = reply["UploadId"], other["UploadId"]
            self.uploads.append({"key": arguments["Key"], "ids": ids, "parts": {}, "ended": False})
        elif method.startswith("upload_part"):
            etag = reply.get("CopyPartResult", reply)["ETag"]
            arguments["UploadId"]["parts"][arguments["PartNumber"]] = etag
        elif method.startswith(("abort", "complete")):
            arguments["UploadId"]["ended"] = True
        elif "ETag" in reply:
            self.etags[arguments["Key"]] = reply["ETag"]


def is_minios_own_way(method, arguments, ours, theirs):
    """In each of these, the fake goes by the documentation of S3 or of HTTP."""
    if "IfMatch" in arguments and method == "put_object":
        return ours == "NoSuchKey"  # MinIO writes, though there is no object to match.
    if method == "abort_multipart_upload":
        return (ours, theirs) == ("NoSuchUpload", [{}])
    if "IfMatch" in arguments and "IfNoneMatch" in arguments:  # HTTP tries If-Match first.
        return ours in ("412", "PreconditionFailed") and theirs == "304"
    if "Range" in arguments:  # MinIO names the range 0 to -1 of an empty object.
        return "bytes 0--1/0" in str(theirs) and ours == [theirs[0] | {"ContentRange": None}]
    if "PaginationConfig" in arguments:
        # MinIO may end on an empty page, and repeats a common prefix that the marker is in.
        start = arguments.get("StartAfter") or arguments.get("Marker", "")
        return listed(ours) == sorted({each for each in listed(theirs) if each[0] > start})
    return False


def listed(pages):
    groups = [(page["Contents"] or []) + (page["CommonPrefixes"] or []) for page in pages]
    return sorted(tuple(each.values()) for group in groups for each in group)


def test_the_same_calls_have_the_same_results(minio_endpoint):
    config, seen = Config(retries={"total_max_attempts": 1}), set()
    with FakeEnv().serve_s3() as server:
        clients = [s3_client(url, config=config) for url in (server.endpoint_url, minio_endpoint)]
        for seed in range(4):
            machine = Machine(seed, clients)
            seen |= {machine.step() for _ in range(200)}
    assert len({method for method, outcome in seen if outcome == "ok"}) == 20
    codes = "NoSuchKey NoSuchUpload PreconditionFailed InvalidRange InvalidPart EntityTooSmall 304"
    assert {outcome for _, outcome in seen} >= set(codes.split())
