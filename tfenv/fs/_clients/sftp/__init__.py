"""The SFTP backend, over asyncssh."""

from tfenv.fs._clients.sftp.filesystem import SftpFileSystem as SftpFileSystem
