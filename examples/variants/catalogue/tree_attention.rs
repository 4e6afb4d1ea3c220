use burn::tensor::{Bool, Device, Tensor, TensorData};
use burn_flash_attention::{Mask, lookup};

/// Checks a tree of draft tokens in one call, for speculative decoding. The nodes are the queries and
/// the last keys. Each sees all keys before the tree, its ancestors and itself.
///
/// `parents` has `None` for a root. One mask serves any number of keys before the tree.
///
/// A node's position is the length of the prefix plus its depth, not its row: rotate its q and k by that, as
/// `GroupedQueryAttention::forward_cached_at` does. `at.position` and `at.distance` count rows, so a window or ALiBi must
/// look the depths up instead. A node's row lies up to `nodes - 1` past its position. So for a window of `n`, give the
/// cache one of `n + nodes - 1`, and join `Mask::last_keys` of that to your own by depth. `Mask::last_keys(n)` would lose keys.
///
/// Reserve a token for each node. Once you know the accepted branch, `KvCache::keep_branch` moves its keys up behind the
/// prefix, in all layers, and drops the other nodes.
///
/// # Panics
///
/// If a parent does not precede its child.
pub fn tree_attention(parents: &[Option<usize>], device: &Device) -> Mask {
    let lineage = lookup(lineage(parents, device));
    Mask::keep(|at| {
        let key_node = at.q - at.distance;
        key_node.lt(0) | lineage.at((at.q, key_node))
    })
}

/// `[nodes, nodes]`: each row marks a node and its ancestors.
fn lineage(parents: &[Option<usize>], device: &Device) -> Tensor<2, Bool> {
    let nodes = parents.len();
    let mut rows = vec![false; nodes * nodes];
    for (node, &parent) in parents.iter().enumerate() {
        if let Some(parent) = parent {
            assert!(parent < node, "node {node} must come after its parent, node {parent}");
            rows.copy_within(parent * nodes..(parent + 1) * nodes, node * nodes);
        }
        rows[node * nodes + node] = true;
    }
    Tensor::from_data(TensorData::new(rows, [nodes, nodes]), device)
}
