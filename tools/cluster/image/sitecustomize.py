"""Gives a pod of the stand-in backend its own host name. Python imports this file as it starts."""

import os
import socket

socket.gethostname = lambda: os.environ["HOSTNAME"]
