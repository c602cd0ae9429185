"""The stand-in backend's data proxy, through which clients reach the object store. Paths are in flyteorg/flyte."""

import hashlib
import uuid
from typing import Any

from cluster import objects
from cluster.actions import Actions
from flyteidl2.cluster import payload_pb2
from flyteidl2.cluster.service_connect import ClusterService
from flyteidl2.common import run_pb2
from flyteidl2.dataproxy import dataproxy_service_pb2 as service
from flyteidl2.dataproxy.dataproxy_service_connect import DataProxyService
from starlette.requests import Request
from starlette.responses import Response


async def upload_inputs(store: str, inputs: Any) -> Any:
    content = inputs.SerializeToString(deterministic=True)
    digest = hashlib.sha256(content).hexdigest()
    await objects.write(f"{store}/offloaded-inputs/{digest}/inputs.pb", content)
    return run_pb2.OffloadedInputData(uri=f"{store}/offloaded-inputs/{digest}", inputs_hash=digest)


class Clusters(ClusterService):  # type: ignore[misc]
    """Follows dataproxy/service/cluster_service.go: clients ask where the data proxy is, and it is here."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint

    async def select_cluster(self, request: Any, ctx: object) -> Any:
        return payload_pb2.SelectClusterResponse(cluster_endpoint=f"http://{self._endpoint}")


class DataProxy(DataProxyService):  # type: ignore[misc]
    """Follows dataproxy/service/dataproxy_service.go, except that it receives uploaded files itself."""

    def __init__(self, store: str, endpoint: str, actions: Actions) -> None:
        self._store = store
        self._endpoint = endpoint
        self._actions = actions
        self._uploads: dict[str, str] = {}

    async def upload_inputs(self, request: Any, ctx: object) -> Any:
        uploaded = await upload_inputs(request.base_dir or self._store, request.inputs)
        return service.UploadInputsResponse(offloaded_input_data=uploaded)

    async def create_upload_location(self, request: Any, ctx: object) -> Any:
        token = uuid.uuid4().hex
        url = self._uploads[token] = f"{self._store}/uploads/{request.content_md5.hex()}/{request.filename}"
        signed_url = f"http://{self._endpoint}/uploads/{token}"
        return service.CreateUploadLocationResponse(signed_url=signed_url, native_url=url)

    async def receive_upload(self, request: Request) -> Response:
        await objects.write(self._uploads[request.path_params["token"]], await request.body())
        return Response()

    async def get_action_data(self, request: Any, ctx: object) -> Any:
        action, response = self._actions.find(request.action_id), service.GetActionDataResponse()
        inputs = await objects.read(action.spec.input_uri.removesuffix("/inputs.pb") + "/inputs.pb")
        response.inputs.MergeFromString(inputs or b"")
        if action.update.output_uri:
            response.outputs.MergeFromString(await objects.read(f"{action.update.output_uri}/outputs.pb") or b"")
        return response
