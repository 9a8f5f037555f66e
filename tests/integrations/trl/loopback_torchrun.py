"""torchrun, with a store that listens on loopback alone. Whatever the address, its own would take every interface."""

import socket
import sys

import torch.distributed as dist
from torch.distributed import run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun finds this server by its port and shares it.
    store = dist.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    run.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
