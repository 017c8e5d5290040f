import copy
import re

import popxl
import pytest
from addons_programs import program
from popxl_addons import NamedTensors
from popxl_addons import named_replica_grouping as groupings
from popxl_addons.dot_tree import DotTree, sanitise
from popxl_addons.named_replica_grouping import NamedReplicaGrouping, get_ild_replica_grouping
from popxl_addons.named_tensors import print_named_tensors


def test_paths_descend_and_misses_raise():
    tree = DotTree.from_dict({"a.b": 1, "a.c": 2, 10: "ten", "2": "two"})
    assert (tree.a.b, tree["a.c"], tree["10"], tree[2], tree[-1]) == (1, 2, "ten", "two", "ten")
    assert "a.b" in tree and "a.b.c" not in tree and "z" not in tree
    assert not hasattr(tree, "z")
    with pytest.raises(KeyError):
        tree.get("a.z")
    assert DotTree()


def test_a_negative_index_counts_back_from_the_largest_number_through_gaps():
    tree = DotTree.from_dict({"a.3": "three", "a.0": "zero", "a.2": "two", "a.z": "last"})
    assert (tree.a[-1], tree["a.-2"], tree.a[-4]) == ("three", "two", "zero")
    assert -3 not in tree.a and -5 not in tree.a and -1 not in tree


@pytest.mark.parametrize("key", ["a b", "a..b", "", -1, "a.-1"])
def test_bad_keys_are_refused(key):
    with pytest.raises(ValueError, match="identifiers"):
        DotTree().insert(key, 0)


def test_insert_is_by_reference_and_guards_the_first_component():
    child, tree = DotTree(), DotTree()
    tree.insert("a.child", child)
    child.insert("x", 1)
    with pytest.raises(ValueError, match="already exists"):
        tree.insert("a.other", 2)
    tree.insert("a.other", 2, overwrite=True)
    assert tree.to_dict() == {"a.child.x": 1, "a.other": 2}


def test_update_copies_and_does_not_merge():
    tree, other = DotTree(a=DotTree(x=1)), DotTree(a=DotTree(y=2))
    with pytest.raises(ValueError):
        tree.update(other)
    tree.update(other, overwrite=True)
    assert other.pop("a.y") == 2
    assert (tree.to_dict(), other.to_dict()) == ({"a.y": 2}, {})


def test_insertion_order_and_sorted_order():
    tree = DotTree.from_dict({"z.b": 0, "2": 1, "z.a": 2, "10": 3})
    assert (tree.keys(), tree.keys_flat()) == (["z", "2", "10"], ["z.b", "z.a", "2", "10"])
    assert (tree.len(), tree.len_flat(), tree.values_flat()) == (3, 4, [0, 2, 1, 3])
    assert tree.unpack() == (["10", "2", "z.a", "z.b"], [3, 1, 2, 0])
    assert DotTree.pack(*tree.unpack()).to_dict() == tree.to_dict()
    with pytest.raises(ValueError):
        DotTree.pack(["a"], [1, 2])


def test_derived_trees_leave_the_original_alone():
    tree = DotTree.from_dict({"a.x": 1, "a.y": 2, "b": 3})
    tree.copy().pop("a.x")
    tree.filter_keys(["a"]).pop("a.x")
    assert tree.map(lambda v: -v).to_dict() == {"a.x": -1, "a.y": -2, "b": -3}
    assert tree.filter_keys(["a.y", "b"]).to_dict() == {"a.y": 2, "b": 3}
    assert tree.to_mapping(DotTree(b="three", c="four")) == {3: "three"}
    assert copy.deepcopy(tree).to_dict() == tree.to_dict()


def test_sanitise():
    assert [sanitise(name) for name in ("ff/weight", "0.w", "ok")] == ["ff_weight", "_0_w", "ok"]


def test_named_tensors_sort_by_tensor_name():
    with program():
        z, a = popxl.constant(0, name="z"), popxl.constant(0, name="a")
    tree = NamedTensors(first=z, second=a)
    assert tree.tensors == (a, z)
    assert tree.remap({z: a, a: z}).named_tensors == {"first": a, "second": z}
    with pytest.raises(KeyError):
        tree.remap({z: a})


def test_groupings_shrink_to_the_link_domain(monkeypatch):
    with program(16) as ir:
        wide = ir.replica_grouping(stride=2, group_size=8)
        assert NamedReplicaGrouping.build_groups(["a.b", "a.c"], wide).a.c is wide
        assert get_ild_replica_grouping(wide) == wide
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", '{"ipuLinkDomainSize": "4"}')
        assert get_ild_replica_grouping(wide) == ir.replica_grouping(stride=2, group_size=2)
        with pytest.raises(ValueError, match="Stride 8"):
            get_ild_replica_grouping(ir.replica_grouping(stride=8))


def test_from_dict_merges_a_subtree_into_a_shared_prefix():
    tree = DotTree.from_dict({"a.x": 1, "a": DotTree(y=2), "empty": DotTree()})
    assert (tree.to_dict(), tree.keys()) == ({"a.x": 1, "a.y": 2}, ["a", "empty"])
    with pytest.raises(TypeError):
        len(tree)


def test_named_tensors_print_with_their_keys(capsys):
    with program():
        print_named_tensors(NamedTensors(a=NamedTensors(b=popxl.constant([1, 2], name="pair"))))
    assert re.fullmatch(r"a\.b: .*pair.*\(2,\).*\n", capsys.readouterr().out)


def test_a_link_domain_has_at_most_64_replicas_unless_the_environment_says(monkeypatch):
    monkeypatch.delenv("POPLAR_TARGET_OPTIONS", raising=False)
    with program(128) as ir:
        everyone, half = ir.replica_grouping(), ir.replica_grouping(group_size=64)
        assert groupings.get_ild_size_from_popdist() == 64 and get_ild_replica_grouping() == half
        assert groupings.is_cross_ild(everyone) and not groupings.is_cross_ild(half)
        assert groupings.fill_none_group(None, half) is groupings.fill_none_group(half, everyone)
        monkeypatch.setenv("POPLAR_TARGET_OPTIONS", "ipuLinkDomainSize=4")
        with pytest.raises(ValueError, match="POPLAR_TARGET_OPTIONS must be JSON"):
            get_ild_replica_grouping()


def test_groupings_shrink_to_one_process(monkeypatch):
    monkeypatch.setattr(popxl.Ir, "instance_replication_factor", 4)
    with program(8) as ir:
        wide, narrow = ir.replica_grouping(2, 4), ir.replica_grouping(2, 2)
        assert groupings.is_cross_instance(wide) and not groupings.is_cross_instance(narrow)
        assert groupings.get_instance_replica_grouping(wide) == narrow
