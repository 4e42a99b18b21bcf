"""The Azure Blob Storage backend.

adlfs finds the endpoint and the credentials, and Azure's SDK signs each request. They are sent
from here, as the SDK's transport would tidy a key's dots and hide how a body moves.
"""

from tfenv.fs._clients.azure.store import AzureStore as AzureStore
