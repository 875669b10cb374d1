"""Harbor's tasks from a folder of the project, in place of its registry. It runs in verifiers' venv."""

from pathlib import Path

from verifiers.v1.tasksets.harbor.taskset import HarborTask, HarborTaskset, parse_task


class OwnTasks(HarborTaskset):
    def load(self):
        for index, folder in enumerate(sorted(Path("harbor_tasks").absolute().iterdir())):
            yield HarborTask(parse_task(folder, index, self.config), self.config.task)


__all__ = ["OwnTasks"]
