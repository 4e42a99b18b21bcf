"""The SFTP backend, over paramiko."""

from tfenv.fs._clients.sftp.filesystem import SftpFileSystem as SftpFileSystem
