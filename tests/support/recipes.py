"""A file of MASE's passes and a SparseML recipe."""

FORMAT = 'name = "integer"\ndata_in_width = 8\ndata_in_frac_width = 3\nweight_width = 8\nweight_frac_width = 7\n'
EVERYTHING = f"""\
model = "toy"
[transform]
style = "graph"
[passes.conv_bn_fusion]
[passes.prune.weight]
sparsity = 0.3
method = "l1-norm"
scope = "global"
[passes.prune.activation]
sparsity = 0.1
method = "l1-norm"
[passes.quantize]
by = "type"
[passes.quantize.default.config]
{FORMAT}
[passes.quantize.linear.config]
name = "NA"
[passes.profile_statistics]
target_weight_nodes = ["linear"]
target_activation_nodes = ["add"]
num_samples = 8
[passes.profile_statistics.weight_statistics.range_min_max]
[passes.profile_statistics.activation_statistics.variance_online]
dims = [2, 3]
[passes.report_graph]
[passes.report_node_type]
[passes.report_node_shape]
[passes.report_node_meta_param]
which = ["software"]
[passes.save_node_meta_param]
[passes.save_mase_graph]
"""
TAGGED = """\
total: 12
dense: 2
rate: 1e-4
training_modifiers:
  - !EpochRangeModifier
    start_epoch: 0
    end_epoch: eval(total)
  - !SetLearningRateModifier
    learning_rate: eval(rate)
pruning_modifiers:
  - !GMPruningModifier
      params: ["re:1\\\\..*0.weight"]
      init_sparsity: 0.1
      final_sparsity: 0.7
      start_epoch: eval(dense)
      end_epoch: eval(total * 0.75)
      update_frequency: 0.25
  - !QuantizationModifier
    start_epoch: 10.5
    freeze_bn_stats_epoch: 11
"""
