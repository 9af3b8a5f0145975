# Ray's cluster launcher: spot machines with eight H100s on Google Cloud. See docs/clusters.md.
# Replace YOUR-PROJECT with your project's id, in both places.
cluster_name: stepstone-gpu
max_workers: 12  # The sum of the limits below.
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: YOUR-PROJECT
  region: us-central1
  availability_zone: us-central1-a
auth:
  ssh_user: ubuntu

# The autoscaler knows a node only by the resources and labels that stand here. `memory` is in bytes, and leaves room
# for Ray and the system.
head_node_type: head
available_node_types:
  # The driver lives here, so this machine is not preemptible. It offers no CPU, so no step crowds the driver.
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts

  # For steps that use no accelerator.
  cpu:
    max_workers: 8
    resources: {CPU: 16, memory: 103079215104}  # 96 GiB
    labels: &spot {ray.io/availability-region: us-central1, ray.io/market-type: spot}
    node_config:
      machineType: n2-highmem-16
      disks: *disks
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}
      # `ray up` makes this account, and gives it only to the head.
      serviceAccounts: &accounts
        - email: ray-autoscaler-sa-v1@YOUR-PROJECT.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
      # This keeps the machine up for most of a preemption's 30 s, while its steps save.
      metadata: &slow-shutdown
        items: [{key: shutdown-script, value: "#!/bin/sh\nsleep 25"}]

  h100:
    max_workers: 4
    resources: {CPU: 200, memory: 1503238553600, GPU: 8}  # 1,400 GiB
    labels:
      <<: *spot
      ray.io/accelerator-type: H100
      stepstone-accelerators-only: "true"
    node_config:
      machineType: a3-highgpu-8g
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2204-amd64-with-nvidia-570
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}
      serviceAccounts: *accounts
      metadata: *slow-shutdown

# Run `ray up` from the root of the checkout.
file_mounts:
  ~/stepstone: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]

# Ray needs the very same Python on every node.
setup_commands:
  - which uv || (sudo apt-get update && sudo apt-get install -y python3-pip && sudo pip3 install uv)
  - test -d ~/env || uv venv --python 3.12.8 ~/env
  - grep -q env/bin/activate ~/.bashrc || echo 'source ~/env/bin/activate' >> ~/.bashrc
  - uv pip install --python ~/env -c ~/stepstone/requirements.txt "$HOME/stepstone[wandb,tensorboard]"
head_setup_commands:
  - uv pip install --python ~/env google-api-python-client cryptography
worker_setup_commands:
  - uv pip install --python ~/env -c ~/stepstone/requirements.txt "$HOME/stepstone[cuda]"

# The dashboard takes jobs from whoever reaches it, so it stays on the head's loopback; `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_JOB_STOP_WAIT_TIME_S=300
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; STEPSTONE_NOTICE_URL=http://metadata.google.internal/computeMetadata/v1/instance/preempted
    ray start --address=$RAY_HEAD_IP:6379
