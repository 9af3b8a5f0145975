# Ray's cluster launcher: preemptible TPU v5p slices on Google Cloud. See docs/clusters.md.
cluster_name: stepstone-tpu
max_workers: 16
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: null  # Yours.
  region: us-east5
  availability_zone: us-east5-a
auth:
  ssh_user: ubuntu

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

  # For steps that prepare data.
  cpu:
    max_workers: 8
    resources: {CPU: 16}
    labels: &spot {ray.io/availability-region: us-east5, ray.io/market-type: spot}
    node_config:
      machineType: n2-standard-16
      disks: *disks
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE}

  # One entry for each size of slice that your steps ask for. The resources are those of one host.
  v5p-8:
    max_workers: 4
    resources: {CPU: 200, TPU: 4, TPU-v5p-8-head: 1}
    labels: *spot
    node_config:
      acceleratorType: v5p-8
      runtimeVersion: v2-alpha-tpuv5
      schedulingConfig: {preemptible: true}

  v5p-16:
    max_workers: 2
    resources: {CPU: 200, TPU: 4, TPU-v5p-16-head: 1}
    labels: *spot
    node_config:
      acceleratorType: v5p-16
      runtimeVersion: v2-alpha-tpuv5
      schedulingConfig: {preemptible: true}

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
  - uv pip install --python ~/env -c ~/stepstone/requirements.txt 'jax[tpu]'

# The dashboard takes jobs from whoever reaches it, so it stays on the head's loopback; `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
