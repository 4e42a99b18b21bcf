"""moto's server, with one put at a time. By itself it lets two racing conditional puts both win."""

import threading

from moto.s3.responses import S3Response
from moto.server import main

_lock, _put_object = threading.Lock(), S3Response.put_object


def put_object(self):
    with _lock:
        return _put_object(self)


if __name__ == "__main__":
    S3Response.put_object = put_object
    main()
