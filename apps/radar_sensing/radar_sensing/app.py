"""The ServerApp and the ClientApp."""

from flwr_quantum.runs.app import client_app, server_app

TASK = "flwr_quantum.tasks.wireless:RadarTask"

server = server_app(TASK)
client = client_app(TASK)
