import pytest

from whale.api.errors import ApiError
from whale.api.inputs import cluster_of
from whale.inputs.clusters import load_cluster


@pytest.mark.parametrize("before", ["", "\n", "\ufeff\n"])
def test_a_path_is_never_read_however_it_is_padded(tmp_path, before):
    path = tmp_path / "cluster.yaml"
    path.write_text("nodes:\n  - {device: T4, devices: 2}\n")
    with pytest.raises(ApiError, match="reads no files"):
        cluster_of(f"{before}{path}\n", None, load_cluster("1xT4"))
    assert cluster_of(before + path.read_text(), None, load_cluster("1xT4")).size == 2
