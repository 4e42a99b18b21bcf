"""paramiko's SFTP server on loopback, which can leave out what some servers leave out."""

import functools
import os
import socket
import socketserver
import threading

import paramiko
from paramiko import SFTP_OK, SFTPAttributes, SFTPServer


def answering(method):
    @functools.wraps(method)
    def answer(*arguments):
        try:
            result = method(*arguments)
        except OSError as error:
            return SFTPServer.convert_errno(error.errno)
        return SFTP_OK if result is None else result

    return answer


class Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == "word" else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


class Handle(paramiko.SFTPHandle):
    def __init__(self, descriptor, server):
        super().__init__()
        self.descriptor, self.server = descriptor, server

    @answering
    def read(self, offset, length):
        return os.pread(self.descriptor, min(length, self.server.longest_read), offset)

    @answering
    def write(self, offset, data):
        os.pwrite(self.descriptor, data, offset)

    @answering
    def stat(self):
        return self.server.described(os.fstat(self.descriptor), is_open=True)

    @answering
    def chattr(self, attributes):
        os.ftruncate(self.descriptor, attributes.st_size)

    def close(self):
        os.close(self.descriptor)


class Files(paramiko.SFTPServerInterface):
    def __init__(self, login, server):
        self.server = server

    def local(self, path):
        return f"{self.server.folder}/{path}"

    def canonicalize(self, path):
        return os.path.realpath(self.local(path)).removeprefix(str(self.server.folder)) or "/"

    @answering
    def open(self, path, flags, attributes):
        return Handle(os.open(self.local(path), flags, attributes.st_mode or 0o666), self.server)

    @answering
    def stat(self, path):
        return self.server.described(os.stat(self.local(path)))

    @answering
    def lstat(self, path):
        return self.server.described(os.lstat(self.local(path)))

    @answering
    def list_folder(self, path):
        with os.scandir(self.local(path)) as entries:
            return [self.server.described(e.stat(follow_symlinks=False), e.name) for e in entries]

    @answering
    def chattr(self, path, attributes):
        SFTPServer.set_file_attr(self.local(path), attributes)

    @answering
    def posix_rename(self, old, new):
        os.rename(self.local(old), self.local(new))

    rename = posix_rename
    mkdir = answering(lambda self, path, attributes: os.mkdir(self.local(path)))
    rmdir = answering(lambda self, path: os.rmdir(self.local(path)))
    remove = answering(lambda self, path: os.remove(self.local(path)))
    readlink = answering(lambda self, path: os.readlink(self.local(path)))


class Connection(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server.transports.append(transport := paramiko.Transport(self.request))
        transport.add_server_key(self.server.key)
        transport.set_subsystem_handler("sftp", SFTPServer, Files, self.server)
        transport.start_server(server=Login())
        transport.join()


class ParamikoServer(socketserver.ThreadingTCPServer):
    """Serves `folder`. `alter(attributes, is_open)` may change what is said of each file."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Connection)
        self.folder, self.key, self.transports = folder, paramiko.ECDSAKey.generate(), []
        self.alter, self.longest_read = lambda attributes, is_open: None, 1 << 20
        self.options = {"host": "127.0.0.1", "port": self.server_address[1], "password": "word"}
        self.options |= {"allow_agent": False, "look_for_keys": False, "ssh_config": None}
        self.options |= {"known_hosts": os.devnull, "host_key_policy": "auto_add"}

    def described(self, status, name=None, *, is_open=False):
        self.alter(attributes := SFTPAttributes.from_stat(status, name), is_open)
        return attributes

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        for transport in self.transports:
            transport.close()
        self.server_close()
