# ST-3: dense weights train through a soft threshold (Vanderschueren and De Vleeschouwer 2023).
name: st3_90
sparsity: 0.9
schedule: st3
start: 0.03
tolerance: 3.0
