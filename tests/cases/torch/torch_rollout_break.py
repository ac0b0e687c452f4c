import torch

torch.manual_seed(14)
policy = torch.nn.Linear(3, 3)
reach = torch.tensor([0.2, 0.5, 0.75])
with torch.no_grad():
    for t in range(20):
        angles = torch.acos(reach)
        if not angles.isfinite().all():
            print("rollout ended at", t)
            break
        torque = policy(angles)
        reach = reach + 0.04 + 0.001 * torque.tanh()
