name: muon
lr: 1.5e-2
weight_decay: 0.1
