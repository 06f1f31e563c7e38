# A run on two nodes of 8 H100s. Set the image, and the storage class of the volume. Then:
#   kubectl apply -n NAMESPACE -f examples/kubernetes/job.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: rlmesh-driver
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rlmesh-driver
rules:
  - apiGroups: [monarch.pytorch.org]
    resources: [monarchmeshes]
    verbs: [create, delete]
  - apiGroups: [batch] # the lease, which ends the workers of a killed driver
    resources: [jobs]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list]
  - apiGroups: [""] # to say why a pod does not start
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: rlmesh-driver
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: rlmesh-driver
subjects:
  - kind: ServiceAccount
    name: rlmesh-driver
---
# The model and the run folder, which every pod must see.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rlmesh-shared
spec:
  accessModes: [ReadWriteMany]
  storageClassName: shared
  resources:
    requests:
      storage: 1Ti
---
# Whoever can reach a worker or the driver can run code there. Let only rlmesh's pods do so.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rlmesh
spec:
  podSelector: &rlmesh-pods
    matchExpressions:
      - key: app.kubernetes.io/name
        operator: In
        values: [rlmesh-driver, monarch-worker]
  ingress:
    - from:
        - podSelector: *rlmesh-pods
---
apiVersion: batch/v1
kind: Job
metadata:
  name: my-run
spec:
  backoffLimit: 6 # each new driver gets new workers, and goes on from the last checkpoint
  podReplacementPolicy: Failed # a run folder takes one driver at a time
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rlmesh-driver
    spec:
      serviceAccountName: rlmesh-driver
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # on SIGTERM, the driver saves a checkpoint
      containers:
        - name: driver
          image: rlmesh:0.1.0 # the workers get this image, and the volumes below
          command: [python, -m, rlmesh.train]
          args:
            - --config=rl_grpo_qwen3_4b
            - --out=/srv/shared/my-run
            - --trainer.dp=8
            - --generator.replicas=4
            - --cluster.launcher=kubernetes
            - --cluster.hosts=2
            - --cluster.gpu=H100
          env:
            - name: HF_HOME
              value: /srv/shared/huggingface
          resources:
            requests:
              cpu: "8"
              memory: 32Gi
          volumeMounts:
            - name: shared
              mountPath: /srv/shared
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: rlmesh-shared
