"""An SFTP server: `python sftp_server.py FOLDER PORT` serves FOLDER/files."""

import asyncio
import os
import sys
from pathlib import Path

import asyncssh


class PasswordServer(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == ("test", "s3cret/word")


class Files(asyncssh.SFTPServer):
    def open(self, path, *more):
        # A test can make the whole server fall silent by asking for a named pipe.
        if (local := Path(os.fsdecode(self.map_path(path)))).is_fifo():
            local.open().close()
        return super().open(path, *more)


async def serve(folder, port):
    key = asyncssh.generate_private_key("ssh-ed25519")
    (folder / "known_hosts").write_bytes(b"[127.0.0.1]:%d " % port + key.export_public_key())
    await asyncssh.listen(
        "127.0.0.1",
        port,
        server_factory=PasswordServer,
        server_host_keys=[key],
        gss_host=None,
        sftp_factory=lambda channel: Files(channel, chroot=bytes(folder / "files")),
    )
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1]), int(sys.argv[2])))
