"""Training. Start at `fit`, which makes a `TrainPlan` and runs a `Trainer` on each rank."""
