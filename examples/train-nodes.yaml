# A Kubernetes Job on several nodes. When one pod is evicted, all ranks save, all pods exit 75, and new pods resume.
# The nodes share no volume: checkpoints go to a bucket. Set the image, the script's arguments and the bucket, and
# put AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and any AWS_ENDPOINT_URL in a Secret. Needs Kubernetes 1.31 or later.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless, so that each pod has a name: train-0.train and so on.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # The number of nodes. Keep these two and PET_NNODES equal.
  completions: 2
  parallelism: 2
  backoffLimit: 6
  # The next pod must not start while this one is still saving.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Status 75 means suspended, which is no failure.
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # Status 2 means a wrong flag, which no new pod will mend.
      - action: FailJob
        onExitCodes: {containerName: train, operator: In, values: [2]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Two steps and a save must fit. The default is 30.
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: your-training-image
          workingDir: /data
          # hf-spawn takes its node rank and the address of pod 0 from the pod.
          command: [hf-spawn, --max-restarts, "3", --step-timeout, auto, --log-dir, /data/logs]
          args: [--nproc-per-node, "8", /app/train.py, --checkpoints, "s3://checkpoints/train"]
          env:
            - {name: PET_NNODES, value: "2"}
          envFrom:
            - secretRef: {name: train-bucket}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # The logs and the job's history go with the pod. A volume claim here would keep them.
        - name: data
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory}
