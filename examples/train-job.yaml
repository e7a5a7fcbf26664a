# A Kubernetes Job on one node that saves when its pod is evicted or preempted, and resumes in the next pod.
# Set the image, the script's arguments and the volume claim. Needs Kubernetes 1.31 or later.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 3
  # The next pod must not start while this one is still saving.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # Status 75 means suspended, which is no failure.
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      # Two steps and a save must fit. The default is 30.
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: your-training-image
          workingDir: /data
          # As PID 1, the manager turns SIGTERM into a suspend and reaps orphans.
          command: [hf-runtime, run, --state-dir, /data/state, --grace, "280", --]
          args: [hf-spawn, --nproc-per-node, "8", --log-dir, /data/logs, /app/train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: train-data}
        - name: shm
          emptyDir: {medium: Memory}
