"""A mock of Ascend's mx_driving for the mock NPU. With `ci/mock_vendor` on the path, it counts as installed."""

raise ImportError("importing mx_driving would redirect all of torch.cuda to the NPU; load only its module _C")
