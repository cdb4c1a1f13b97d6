# TRL's command, as it is installed, on a data set that a step before it draws.
set -e
python draw_data.py
trl sft --config sft.yaml
