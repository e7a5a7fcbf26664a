"""A real Kubernetes control plane in namespaces of its own, and a kubelet for it that runs pods as processes."""

import base64
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import runtime_s3
from runtime_harness import environment, until

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
KUBECONFIG = {
    "clusters": [
        {"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}}
    ],
    "users": [{"name": "test", "user": {"token": "test"}}],
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "current-context": "test",
}
CONTROL_PLANE = """
ip link set lo up
ip link add switch type bridge
ip addr add 10.9.0.1/24 dev switch
ip link set switch up
openssl genrsa -out accounts.key 2048
echo test,test,1,system:masters > tokens.csv
etcd --data-dir etcd --unsafe-no-fsync &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 10.9.0.1 \\
    --cert-dir certificates --token-auth-file tokens.csv --service-account-issuer test \\
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \\
    --service-cluster-ip-range 10.96.0.0/24 --endpoint-reconciler-type none --disable-admission-plugins ServiceAccount &
until kubectl get namespace default; do sleep 0.5; done
touch ready
kube-controller-manager --kubeconfig "$KUBECONFIG" --controllers job --leader-elect=false --secure-port 0
"""
# Runs as PID 1 of the pod's namespaces, and becomes the container's command once its cable is in.
POD = """
hostname "$1"; address=$2; hosts=$3; shift 3
until ip link set eth0 up 2>/dev/null; do sleep 0.05; done
ip link set lo up
ip addr add "$address/24" dev eth0
mount --bind "$hosts" /etc/hosts
mount -t tmpfs none /dev/shm
exec "$@"
"""
NAMESPACES = ["unshare", "--uts", "--net", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]


class Cluster:
    def __init__(self, folder, stack):
        tools = ("kube-apiserver", "kube-controller-manager", "kubectl", "etcd", "openssl", "ip", "weed")
        if (missing := [tool for tool in tools if not shutil.which(tool, path=PATH)]) or os.geteuid():
            pytest.fail(f"This needs root and {missing or tools}. `nox -s kubernetes` installs Kubernetes.")
        (folder / "kubeconfig").write_text(json.dumps(KUBECONFIG))
        self._env = environment(PATH=PATH, KUBECONFIG=folder / "kubeconfig", HOME=folder)
        log = stack.enter_context((folder / "log").open("w"))
        command = [*NAMESPACES, "bash", "-ec", CONTROL_PLANE]
        plane = stack.enter_context(
            subprocess.Popen(command, cwd=folder, env=self._env, stdout=log, stderr=log)
        )
        stack.callback(plane.kill)
        self._enter = ["nsenter", f"--target={plane.pid}", "--net"]
        until(lambda: (folder / "ready").exists() or plane.poll() is not None)
        assert plane.poll() is None, (folder / "log").read_text()[-3000:]
        (folder / "s3").mkdir()
        self.bucket = stack.enter_context(runtime_s3.server(folder / "s3", "10.9.0.1", self._enter))

    def call(self, *command, stdin=None):
        words = [*self._enter, *map(str, command)]
        done = subprocess.run(words, env=self._env, input=stdin, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout


class Kubelet:
    """Runs the pods of one namespace. /data and /app become folders of ours, and `edit` sets the arguments."""

    def __init__(self, cluster, namespace, folder, app, edit):
        self.cluster, self.namespace, self.folder = cluster, namespace, folder
        self.statuses = {}
        self._app, self._edit = app, edit
        self._running, self._told, self._addresses = {}, set(), {}
        cluster.call("kubectl", "create", "namespace", namespace)
        literals = (f"--from-literal={key}={value}" for key, value in cluster.bucket.items())
        self.kubectl("create", "secret", "generic", "train-bucket", *literals)

    def kubectl(self, *words, stdin=None):
        return self.cluster.call("kubectl", "--namespace", self.namespace, *words, stdin=stdin)

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def evict(self, pod):
        self._post(pod, "eviction", {"apiVersion": "policy/v1", "kind": "Eviction"})

    def log(self, pod="*"):
        return "".join(
            path.read_text() for path in sorted(self.folder.glob(f"{pod}.log"), key=os.path.getmtime)
        )

    def sync(self):
        pods = self.get("pods")
        for pod in pods:
            name = pod["metadata"]["name"]
            if name not in self._running:
                self._start(pod)
            elif name not in self.statuses and (status := self._running[name].poll()) is not None:
                self._finish(pod, status)
            elif name not in {*self._told, *self.statuses} and "deletionTimestamp" in pod["metadata"]:
                self._told.add(name)
                psutil.Process(self._running[name].pid).children()[0].terminate()  # PID 1 alone
        return pods

    def close(self):
        for process in self._running.values():
            process.kill()
            process.wait()

    def _post(self, pod, subresource, body):
        path = f"/api/v1/namespaces/{self.namespace}/pods/{pod}/{subresource}"
        self.kubectl(
            "create", "--raw", path, "-f", "-", stdin=json.dumps({**body, "metadata": {"name": pod}})
        )

    def _set_status(self, pod, phase, state):
        container = {
            "name": "train",
            "image": "",
            "imageID": "",
            "ready": False,
            "restartCount": 0,
            "state": state,
        }
        patch = json.dumps({"status": {"phase": phase, "containerStatuses": [container]}})
        self.kubectl("patch", "pod", pod, "--subresource=status", "--patch", patch)

    def _start(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        (container,) = spec["containers"]
        self._post(name, "binding", {"apiVersion": "v1", "kind": "Binding", "target": {"name": "node"}})
        hostname, address = spec.get("hostname", name), f"10.9.0.{10 + len(self._running)}"
        self._publish(pod, hostname, address)
        words = [*container["command"], *container["args"], container["workingDir"]]
        (own := self.folder / name).mkdir()
        is_claimed = any("persistentVolumeClaim" in volume for volume in spec["volumes"])
        for inside, outside in {"/data": self.folder if is_claimed else own, "/app": self._app}.items():
            words = [
                word.replace(inside, str(outside), 1) if word.startswith(inside) else word for word in words
            ]
        *command, folder = words
        variables = {each["name"]: _value(each, pod) for each in container.get("env", [])}
        variables |= {"HOME": own, "TMPDIR": own}
        for source in container.get("envFrom", []):
            secret = json.loads(self.kubectl("get", "secret", source["secretRef"]["name"], "--output=json"))
            variables |= {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}
        with (self.folder / f"{name}.log").open("w") as log:
            self._running[name] = process = subprocess.Popen(
                [
                    *NAMESPACES,
                    "bash",
                    "-ec",
                    POD,
                    "pod",
                    hostname,
                    address,
                    self.folder / "hosts",
                    *self._edit(command),
                ],
                cwd=folder,
                env=environment(PATH=PATH, KUBERNETES_SERVICE_HOST="10.96.0.1", **variables),
                stdout=log,
                stderr=log,
            )
        until(psutil.Process(process.pid).children)
        port = f"pod{process.pid}"
        self.cluster.call(
            "ip", "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", process.pid
        )
        self.cluster.call("ip", "link", "set", port, "master", "switch", "up")
        self._set_status(name, "Running", {"running": {}})

    def _publish(self, pod, hostname, address):
        """The cluster's DNS: a pod has a full name only through a headless Service that selects it."""
        names = [hostname]
        for service in self.get("services"):
            is_selected = service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            is_headless = service["spec"]["clusterIP"] == "None"
            if is_selected and is_headless and service["metadata"]["name"] == pod["spec"].get("subdomain"):
                names.insert(0, f"{hostname}.{pod['spec']['subdomain']}.{self.namespace}.svc.cluster.local")
        self._addresses[hostname] = f"{address} {' '.join(names)}\n"
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *self._addresses.values()]))

    def _finish(self, pod, status):
        name = pod["metadata"]["name"]
        self.statuses[name] = status
        self._set_status(name, "Failed" if status else "Succeeded", {"terminated": {"exitCode": status}})
        if "deletionTimestamp" in pod["metadata"]:
            self.kubectl("delete", "pod", name, "--force", "--wait=false", "--ignore-not-found")


def _value(variable, pod):
    if "value" in variable:
        return variable["value"]
    kind, key, _ = variable["valueFrom"]["fieldRef"]["fieldPath"].split("'")  # metadata.labels['KEY']
    return pod["metadata"][kind.removeprefix("metadata.").rstrip("[")][key]
