//! PackGQA for the backward pass. With few queries, a step of one head is mostly padding. So the queries of all heads
//! of a group are taken for those of one head, in a problem, a rule and tensors that are restated for that.

use crate::{
    algorithm::may_sum_sink_by_score,
    block_mask::TableCache,
    engine::{BackwardTensors, Pass, SHORT, contiguous},
    geometry::Job,
    launch::{DeviceTensor, Launcher},
    problem::{Band, Gradients, Incoming, Inputs, Outputs, Problem},
    rule::{Binary, Depends, Graph, Id, Leaf, Node, Params, Rule},
};
use std::sync::Arc;

/// With more, steps are full enough.
const MOST_QUERIES: usize = 32;
/// A row's head is found by a product and this shift, which is exact for so many rows.
const SHIFT: i32 = 16;
const MOST_ROWS: usize = (1 << SHIFT) / MOST_QUERIES;

/// The int parameters that come before a rule's own. [`restated`] names them.
const SLOTS: usize = 6;

/// Row `member * queries + query` of a key head is that query of the group's head number `member`.
pub(super) struct Folded {
    pub problem: Problem,
    pub rule: Rule,
    ints: [i32; SLOTS],
}

impl Folded {
    /// Whether it pays. With several queries, q, O and dO may have to be copied, which takes many steps to repay.
    pub fn suits(problem: &Problem, rule: &Rule) -> bool {
        let (group, queries) = (problem.group(), problem.queries);
        let steps = problem.batch * problem.heads * problem.keys.div_ceil(SHORT);
        let pays = match queries {
            ..=1 => group > 1,
            _ if problem.keys < 4 * queries => false,
            2..=8 => group >= 4 && steps >= 512,
            _ => group >= 8 && steps >= 2048,
        };
        let limits_by_head = rule.key_limit.is_some_and(|limit| rule.graph.depends(limit).on(Depends::HEAD));
        problem.is_dense()
            && pays
            && (1..=MOST_QUERIES).contains(&queries)
            && group * queries <= MOST_ROWS
            && !limits_by_head
            && !may_sum_sink_by_score(problem, rule)
    }

    pub fn new(problem: &Problem, rule: &Rule) -> Self {
        let (group, queries, keys) = (problem.group() as i32, problem.queries as i32, problem.keys as i32);
        let (lowest, highest) = problem.band.bounds(problem.queries, problem.keys);
        let has_band = lowest > 1 - queries || highest < keys - 1;
        // This band holds what any of the heads sees, and the rule then hides the rest.
        let band =
            if has_band { Band { ceiling: highest, highest: Band::ALL.highest, ..problem.band } } else { Band::ALL };
        let rows = problem.group() * problem.queries;
        Self {
            problem: Problem {
                heads: problem.key_heads,
                queries: rows,
                longest_queries: rows,
                band,
                bias: None,
                ..*problem
            },
            rule: restated(rule, has_band),
            ints: [group, queries, ((1 << SHIFT) + queries - 1) / queries, keys - queries, lowest, highest],
        }
    }

    /// Runs the `kernels` of the folded problem. The heads of the gradient of q must lie one after the other.
    pub fn backward(
        self,
        pass: Pass<'_>,
        tensors: &BackwardTensors<'_>,
        kernels: impl FnOnce(Pass<'_>, &BackwardTensors<'_>),
    ) {
        let (Job { launcher, inputs, rule_params, .. }, group) = (pass.job, pass.job.problem.group());
        let fold = |tensor| fold(launcher, tensor, group);
        let inputs = &Inputs { q: fold(&inputs.q), ..inputs.clone() };
        let rule_params = &Params { ints: [&self.ints, &rule_params.ints[..]].concat(), ..rule_params.clone() };
        let saved = &Outputs { out: fold(&tensors.saved.out), ..tensors.saved.clone() };
        let incoming = &Incoming { out: fold(&tensors.incoming.out), lse: tensors.incoming.lse.as_ref().map(fold) };
        let gradients = &Gradients { q: fold(&tensors.gradients.q), ..tensors.gradients.clone() };
        // The mask's own tables are for other rows, and the band alone needs none.
        let tables = pass.job.rule.keep.map(|_| TableCache::default());
        let job = Job { problem: &self.problem, rule: &Arc::new(self.rule), rule_params, inputs, ..pass.job };
        kernels(
            Pass { job, tables: tables.as_ref(), ..pass },
            &BackwardTensors { saved, incoming, gradients, ..*tensors },
        );
    }
}

/// A view of `[batch, heads, queries, ..]` in which the heads of a `group` are one. It is of a copy if need be.
fn fold(launcher: &Launcher<'_>, tensor: &DeviceTensor, group: usize) -> DeviceTensor {
    let (queries, mut folded) = (tensor.shape[2], tensor.clone());
    if queries > 1 && tensor.strides[1] != queries * tensor.strides[2] {
        folded.shape.resize(4, 1);
        folded.strides.resize(4, 1);
        folded = contiguous(launcher, &folded);
        folded.shape.clone_from(&tensor.shape);
        folded.strides.truncate(tensor.shape.len());
    }
    [folded.shape[1], folded.shape[2]] = [tensor.shape[1] / group, queries * group];
    [folded.strides[1], folded.strides[2]] = [folded.strides[1] * group, folded.strides[1] / queries];
    folded
}

/// The same expressions of the folded rows. Its backward kernels need no sink.
fn restated(rule: &Rule, has_band: bool) -> Rule {
    if !has_band && rule.graph.size() == 0 {
        return Rule::default();
    }
    let mut graph = Graph::default();
    let [group, queries, reciprocal, offset, lowest, highest]: [Id; SLOTS] =
        std::array::from_fn(|slot| graph.add(Node::IntParam(slot)));
    let [key_head, row, key] = [Leaf::Head, Leaf::Query, Leaf::Key].map(|leaf| graph.add(Node::Leaf(leaf)));
    let (scaled, shift) = (graph.binary(Binary::Mul, row, reciprocal), graph.add(Node::Int(SHIFT)));
    let member = graph.binary(Binary::ShrUnsigned, scaled, shift);
    let (first_head, first_row) =
        (graph.binary(Binary::Mul, key_head, group), graph.binary(Binary::Mul, member, queries));
    let (head, query) = (graph.binary(Binary::Add, first_head, member), graph.binary(Binary::Sub, row, first_row));
    let diagonal = graph.binary(Binary::Sub, key, query);

    let mut new: Vec<Option<Id>> = vec![None; rule.graph.size()];
    for id in rule.graph.reachable([rule.score, rule.keep, rule.key_limit, rule.retain].into_iter().flatten()) {
        new[id.index()] = Some(match rule.graph.node(id).clone() {
            Node::Leaf(Leaf::Head) => head,
            Node::Leaf(Leaf::Query) => query,
            Node::Leaf(Leaf::Offset) => offset,
            Node::Leaf(Leaf::Distance) => graph.binary(Binary::Sub, offset, diagonal),
            Node::IntParam(slot) => graph.add(Node::IntParam(SLOTS + slot)),
            node => graph.add(node.map_operands(|operand| new[operand.index()].expect("operands come first"))),
        });
    }
    let [score, mut keep, key_limit, retain] =
        [rule.score, rule.keep, rule.key_limit, rule.retain].map(|root| root.and_then(|root| new[root.index()]));
    if has_band {
        let (from, to) = (graph.binary(Binary::Le, lowest, diagonal), graph.binary(Binary::Le, diagonal, highest));
        keep = [from, to].into_iter().chain(keep).reduce(|a, b| graph.binary(Binary::And, a, b));
    }
    Rule { graph, score, keep, key_limit, retain, ..Rule::default() }
}
