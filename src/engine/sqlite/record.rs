//! Logs a source's schema changes in its change table, by comparing the schema with the one that
//! `redotrail_objects` holds. Every function here runs inside the caller's transaction.
//!
//! Our triggers follow a table through a rename and keep its columns from being dropped. So while
//! they are on it, they tell its old name and its columns are known by their places. Without them
//! it is matched by name, and loaded again, since its rows were not watched either.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use rusqlite::{Connection, params};

use super::file::{OrFault, has_table, rows};
use super::triggers::{DDL, NOW};
use super::watch::{self, Names};
use super::{NAME, SCHEMA, objects, text};
use crate::lcr::TableName;
use crate::lcr::schema::{Class, Difference, Object, SchemaChange};

fn recorded(connection: &Connection) -> Result<Vec<Object>> {
    let json = rows(connection, "SELECT objects FROM redotrail_objects", [], |row| row.get::<_, String>(0))?;
    Ok(json.first().map(|json| serde_json::from_str(json)).transpose()?.unwrap_or_default())
}

fn is_of(object: &Object, tables: &Names) -> bool {
    object.table.as_ref().is_some_and(|table| tables.contains(&table.table))
}

/// The schema, with each table whose triggers are lifted still as it was, and the tables that have lost theirs.
fn look(connection: &Connection, recorded: &[Object]) -> Result<(Vec<Object>, Names)> {
    let (tables, mut objects) = (watch::table_names(connection)?, objects::all(connection)?);
    let (mut lifted, mut lost) = (Names::new(), Names::new());
    for watched in watch::watched(connection)?
        .into_iter()
        .filter(|watched| tables.contains(&watched.name) && !watched.has_triggers())
    {
        if watched.is_lifted { &mut lifted } else { &mut lost }.insert(watched.name);
    }
    objects.retain(|object| !is_of(object, &lifted));
    objects.extend(recorded.iter().filter(|object| is_of(object, &lifted)).cloned());
    Ok((objects, lost))
}

pub fn is_behind(connection: &Connection) -> Result<bool> {
    let recorded = recorded(connection)?;
    let (objects, lost) = look(connection, &recorded)?;
    Ok(objects != recorded || !lost.is_empty() || !watch::renamed(connection)?.is_empty())
}

/// Logs what has changed, renews the triggers, and lets `act` add more. Indexes are logged after the
/// rows that all this brings up to date, which a unique one may depend on.
pub fn around<T>(connection: &Connection, act: impl FnOnce() -> Result<T>) -> Result<T> {
    if !has_table(connection, "redotrail_objects")? {
        return act();
    }
    let renamed = watch::follow_renames(connection)?;
    let before = recorded(connection)?;
    let (after, lost) = look(connection, &before)?;
    let watched = watch::watched(connection)?;
    let intact =
        watched.iter().filter(|watched| watched.has_triggers()).map(|watched| watched.name.clone()).collect();
    let differences = compare(&before, &after, &renamed, &intact, &lost);
    let dropped = before
        .iter()
        .filter(|object| object.class == Class::Table && !renamed.contains_key(&object.name))
        .map(|table| table.name.clone());
    watch::forget_tables(connection, &(&dropped.collect::<Names>() - &watch::table_names(connection)?))?;
    let old_tables: Names = after
        .iter()
        .filter(|object| object.class == Class::Table)
        .map(|object| object.name.clone())
        .filter(|name| {
            !differences
                .iter()
                .filter_map(Difference::created)
                .any(|new| new.class == Class::Table && new.name == *name)
        })
        .collect();
    // The rows that are older than such a column have values that no description can give.
    let computed = differences.iter().filter_map(Difference::created).filter(|object| {
        let facts = object.column.as_ref().filter(|_| is_of(object, &old_tables));
        facts.is_some_and(|facts| {
            facts.generated.is_some() || facts.fill.is_none() && !object.settings.is_empty()
        })
    });
    let mut reloads: Vec<TableName> = lost
        .iter()
        .map(|name| TableName::new(SCHEMA, name))
        .chain(computed.filter_map(|column| column.table.clone()))
        .collect();
    let (indexes, differences): (Vec<_>, _) = differences.into_iter().partition(|difference| {
        difference.created().is_some_and(|object| object.class == Class::Index && is_of(object, &intact))
    });
    // REPLACE may have removed rows for a unique index that the triggers did not know.
    let is_unique = |index: &&Object| index.key.as_ref().is_some_and(|key| key.is_unique);
    let guarded: Vec<_> = indexes
        .iter()
        .filter_map(Difference::created)
        .filter(is_unique)
        .filter_map(Object::parent_name)
        .collect();
    for watched in watched.iter().filter(|watched| guarded.iter().any(|table| table.table == watched.name)) {
        reloads.extend(
            watch::has_fresh_changes(connection, watched)?.then(|| TableName::new(SCHEMA, &watched.name)),
        );
    }
    if after != before {
        connection.execute("DELETE FROM redotrail_objects", []).or_fault()?;
        connection
            .execute("INSERT INTO redotrail_objects VALUES (?1)", [serde_json::to_string(&after)?])
            .or_fault()?;
    }
    log(connection, SchemaChange { differences, reloads, ..SchemaChange::default() })?;
    for watched in watched.iter().filter(|watched| watched.has_triggers() || lost.contains(&watched.name)) {
        watch::install(connection, &watched.name, Some(watched), None)?;
    }
    let outcome = act()?;
    log(connection, SchemaChange { differences: indexes, ..SchemaChange::default() }).map(|()| outcome)
}

fn log(connection: &Connection, change: SchemaChange) -> Result<()> {
    if change.is_empty() || watch::readers(connection)?.is_empty() {
        return Ok(());
    }
    let json = serde_json::to_string(&SchemaChange { engine: NAME.into(), is_late: true, ..change })?;
    let sql = format!("INSERT INTO redotrail_changes (op, at, v1) VALUES ('{DDL}', {NOW}, ?1)");
    connection.execute(&sql, params![json]).or_fault().map(drop)
}

fn compare(
    before: &[Object],
    after: &[Object],
    renamed: &BTreeMap<String, String>,
    intact: &Names,
    lost: &Names,
) -> Vec<Difference> {
    let table_now = |name: &str| match renamed.get(name) {
        Some(now) => now.clone(),
        // Its name has passed to another, so it is gone. No table can have this one.
        None if renamed.values().any(|now| now == name) => format!("sqlite_ {name}"),
        None => name.to_owned(),
    };
    let column =
        |object: &Object| Some((object.parent.as_ref()?.name.clone(), object.column.as_ref()?.place));
    let names: HashMap<_, _> =
        after.iter().filter_map(|object| Some((column(object)?, &object.name))).collect();
    let places: HashMap<_, _> = before
        .iter()
        .filter_map(|object| column(object).map(|(table, place)| ((table, &object.name), place)))
        .collect();
    let column_now = |table: &str, name: &String| {
        let place = places.get(&(table.to_owned(), name)).filter(|_| intact.contains(&table_now(table)));
        place
            .and_then(|place| names.get(&(table_now(table), *place)))
            .map_or(name.clone(), |name| (*name).clone())
    };
    let mut unmatched: HashMap<&str, &Object> =
        after.iter().map(|object| (object.id.as_str(), object)).collect();
    let mut differences = Vec::new();
    for object in before {
        let (mut object, mut now) = (object.clone(), object.clone());
        if let Some(parent) = &mut now.parent {
            let table = parent.name.clone();
            parent.name = table_now(&table);
            now.key
                .iter_mut()
                .flat_map(|key| &mut key.columns)
                .for_each(|name| *name = column_now(&table, name));
            now.key
                .iter_mut()
                .flat_map(|key| &mut key.references)
                .for_each(|other| other.table = table_now(&other.table));
            now.name = if now.class == Class::Column { column_now(&table, &now.name) } else { now.name };
        } else {
            now.name = table_now(&now.name);
        }
        object.id = objects::id_of(&now);
        if let (Some(parent), Some(name)) = (&mut object.parent, now.parent) {
            parent.id = objects::id_of(&Object { class: Class::Table, name: name.name, ..Object::default() });
        }
        if object.class == Class::Table && lost.contains(&now.name) {
            object.version = "rebuilt".into();
        }
        let after = unmatched.remove(object.id.as_str()).cloned();
        // The target's text will follow a rename, which under `legacy_alter_table` the source's has not.
        let still_named = after.iter().flat_map(|after| &after.needs).filter_map(|need| need.name.clone());
        let unfollowed: Vec<_> = still_named
            .filter_map(|name| renamed.get(&name.table).map(|now| (name, TableName::new(SCHEMA, now))))
            .collect();
        if !unfollowed.is_empty() && object.class != Class::Column {
            object.definition = text::respell(&object.definition, &unfollowed);
            object.version = "followed".into();
        }
        differences
            .extend((after.as_ref() != Some(&object)).then_some(Difference { before: Some(object), after }));
    }
    differences.extend(
        after
            .iter()
            .filter(|object| unmatched.contains_key(object.id.as_str()))
            .cloned()
            .map(Difference::creation),
    );
    differences
}
