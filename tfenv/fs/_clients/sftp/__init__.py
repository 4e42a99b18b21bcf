"""The SFTP backend, over paramiko."""

import sys

from tfenv.fs._clients.sftp import session
from tfenv.fs._clients.sftp.filesystem import SftpFileSystem as SftpFileSystem

sys.modules["tfenv.fs._clients.sftp_session"] = session  # Pickles from release 1.0 use this name.
