"""Sends half of an upload, and waits to be killed."""

import sys

import numpy as np

from support.rude import half_upload
from support.servers import Raw

raw = Raw(sys.argv[1])
session = raw.open()
raw.upload(session, np.ones(1 << 20))
with half_upload(raw, session, 16 << 20) as messages:
    raw.stub.Upload(messages)
