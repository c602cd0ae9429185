"""The stand-in backend's deployed tasks. It follows runs/service/task_service.go in flyteorg/flyte."""

from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from flyteidl2.common import list_pb2
from flyteidl2.task import task_definition_pb2
from flyteidl2.task import task_service_pb2 as service
from flyteidl2.task.task_service_connect import TaskService


def _key(task_id: Any) -> tuple[str, ...]:
    return task_id.project, task_id.domain, task_id.name, task_id.version


def _matches(task: Any, wanted: Any) -> bool:
    value = getattr(task.task_id, wanted.field)
    return wanted.values[0] in value if wanted.function == list_pb2.Filter.CONTAINS else value in wanted.values


class Tasks(TaskService):  # type: ignore[misc]
    def __init__(self) -> None:
        self._deployed: dict[tuple[str, ...], Any] = {}

    def add(self, task_id: Any, spec: Any) -> None:
        details = self._deployed[_key(task_id)] = task_definition_pb2.TaskDetails(task_id=task_id, spec=spec)
        details.metadata.short_name = spec.short_name
        details.metadata.environment_name = spec.environment.name
        details.metadata.deployed_at.GetCurrentTime()

    def find(self, task_id: Any) -> Any:
        if _key(task_id) not in self._deployed:
            raise ConnectError(Code.NOT_FOUND, f"The task {task_id.name} was not found.")
        return self._deployed[_key(task_id)]

    async def deploy_task(self, request: Any, ctx: object) -> Any:
        self.add(request.task_id, request.spec)
        return service.DeployTaskResponse()

    async def get_task_details(self, request: Any, ctx: object) -> Any:
        return service.GetTaskDetailsResponse(details=self.find(request.task_id))

    async def list_tasks(self, request: Any, ctx: object) -> Any:
        """Lists in the order of deployment, or in the reverse order."""
        query, scope = request.request, (request.project_id.name, request.project_id.domain)
        found = [
            task_definition_pb2.Task(task_id=task.task_id, metadata=task.metadata)
            for key, task in self._deployed.items()
            if key[:2] == scope and all(_matches(task, wanted) for wanted in query.filters)
        ]
        if query.sort_by.direction == list_pb2.Sort.DESCENDING:
            found.reverse()
        start = int(query.token or 0)
        end = start + (query.limit or len(found))
        return service.ListTasksResponse(tasks=found[start:end], token=str(end) if end < len(found) else "")
