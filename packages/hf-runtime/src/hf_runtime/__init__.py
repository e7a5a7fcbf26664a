"""Save when preempted and resume where you stopped, on a laptop, Slurm, Kubernetes or HAI."""

from hf_runtime._api.except_hook import bind_hf_except_hook
from hf_runtime._api.health import print_gpu_info
from hf_runtime._api.identity import (
    BaseTask,
    current_selector_task,
    nb_name,
    node_name,
    rank,
    task_id,
    user_name,
)
from hf_runtime._api.requests import (
    disable_warn,
    get_whole_life_state,
    send_data,
    set_priority,
    set_watchdog_time,
    set_whole_life_state,
    time_left,
)
from hf_runtime._api.suspend import finished, go_suspend, should_suspend
from hf_runtime._checkpoint import Checkpointer
from hf_runtime._errors import CheckpointError, ClusterError
from hf_runtime._hai.enums import EXP_PRIORITY, WARN_TYPE
from hf_runtime._notice.listener import receive_suspend_command, start
from hf_runtime._trainers import attach

__version__ = "0.3.0"

__all__ = [
    "EXP_PRIORITY",
    "WARN_TYPE",
    "BaseTask",
    "CheckpointError",
    "Checkpointer",
    "ClusterError",
    "attach",
    "bind_hf_except_hook",
    "current_selector_task",
    "disable_warn",
    "finished",
    "get_whole_life_state",
    "go_suspend",
    "nb_name",
    "node_name",
    "print_gpu_info",
    "rank",
    "receive_suspend_command",
    "send_data",
    "set_priority",
    "set_watchdog_time",
    "set_whole_life_state",
    "should_suspend",
    "start",
    "task_id",
    "time_left",
    "user_name",
]
