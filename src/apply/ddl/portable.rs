//! What is left of a schema change for a target that has no such partitions, or is another engine.

use std::collections::HashSet;

use super::Report;
use super::naming::Namer;
use crate::lcr::TableName;
use crate::lcr::schema::{Class, Difference, IGNORES_CASE, Object, SchemaChange};

/// The partitioned tables whose targets are not.
pub fn flat_roots(change: &SchemaChange, namer: &Namer<'_>) -> HashSet<TableName> {
    let in_partitions =
        change.differences.iter().flat_map(Difference::sides).filter(|object| object.depth > 0);
    let roots: HashSet<&TableName> = in_partitions.filter_map(|object| object.table.as_ref()).collect();
    roots.into_iter().filter(|root| namer.is_flat(root)).cloned().collect()
}

/// Takes out the partitions of `roots`. Rows that come or go with one call for a load.
pub fn flatten(change: &mut SchemaChange, roots: &HashSet<TableName>) {
    let is_hidden =
        |object: &Object| object.depth > 0 && object.table.as_ref().is_some_and(|root| roots.contains(root));
    let dropped = change.differences.iter().filter_map(Difference::dropped);
    let dropped: HashSet<TableName> =
        dropped.filter(|object| object.class == Class::Table).map(Object::full_name).collect();
    for Difference { before, after } in &mut change.differences {
        let hidden = [&*before, &*after].map(|side| side.as_ref().is_some_and(is_hidden));
        let is_table = before.as_ref().is_some_and(|before| before.class == Class::Table);
        if is_table && hidden[0] != hidden[1] {
            let holders =
                before.iter().filter(|_| hidden[0]).chain(&*after).filter_map(|side| side.table.clone());
            change.reloads.extend(holders.filter(|table| !dropped.contains(table)));
        }
        before.take_if(|_| hidden[0]);
        after.take_if(|_| hidden[1]);
    }
    change.differences.retain(|difference| difference.sides().next().is_some());
}

/// The tables whose values another engine holds in a form that is no longer theirs, or never got.
pub fn respelled_tables(change: &SchemaChange) -> Vec<TableName> {
    let form = |object: &Object| object.column.as_ref().map(|facts| (facts.kind, facts.is_unsent));
    let changed = change
        .differences
        .iter()
        .filter_map(Difference::both)
        .filter(|(before, after)| form(before) != form(after));
    changed.filter_map(|(_, after)| after.table.clone()).chain(change.respelled.iter().cloned()).collect()
}

/// The object with nothing of its own engine's, if there is more to it than that.
pub fn strip(object: &Object, report: &mut Report) -> Option<Object> {
    let is_plain = object.key.as_ref().is_some_and(|key| !key.columns.is_empty());
    let reason = match (object.class, &object.column) {
        (Class::Schema, _) => return None,
        // Counters go by their columns, and what is left out is named once, not by its parts.
        (Class::Sequence | Class::Identity, _) if object.table.is_some() => return None,
        _ if object.parent.is_some() && object.table.is_none() => return None,
        (Class::Column, Some(facts)) if facts.is_unsent => {
            "it is computed, and the source does not send its values"
        }
        (Class::Table | Class::Column, _) => "",
        (Class::Key | Class::Index | Class::ForeignKey, _) if is_plain => "",
        (Class::Key | Class::Index, _) => "only those on plain columns and all rows pass to another engine",
        (Class::Type, _) => "on another engine its values are kept in a plain type",
        _ => "its kind does not pass to another engine",
    };
    if !reason.is_empty() {
        report.leave_out(format!("{object} is left out: {reason}."));
        return None;
    }
    if object.settings.contains_key(IGNORES_CASE) {
        report.leave_out(format!(
            "The cascades of {object} miss rows that spell its key in another case. Give such rows their parent's spelling on the source."
        ));
    }
    let mut column = object.column.clone();
    if let Some(facts) = &mut column {
        if object.settings.contains_key("default") && facts.constant.is_none() && !facts.is_counter {
            report.leave_out(format!(
                "The default of {object} is left out: only plain constants pass to another engine."
            ));
        }
        if facts.generated.take().is_some() {
            report.leave_out(format!(
                "The expression of {object} is left out: it is a plain column on the target."
            ));
        }
    }
    let Object { id, class, keyword, schema, name, parent, table, key, .. } = object.clone();
    Some(Object { id, class, keyword, schema, name, parent, table, key, column, ..Object::default() })
}
