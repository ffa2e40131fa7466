//! Reads from the target's catalog what apply must know about a table.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::binary::Form;
use super::connection::{Connection, Record, first};
use super::login::Greeting;
use super::{kind_of, qualified};
use crate::engine::{TargetTable, quote};
use crate::lcr::{Kind, TableName};
use crate::rules::{Accepts, Slot};

/// What becomes of the table's own triggers and foreign keys.
#[derive(Clone, Copy, PartialEq)]
pub enum Triggers {
    Suppressed,
    /// The user asked for them.
    Wanted,
    /// The user did not, but may not turn them off.
    Unavoidable,
    /// The table is only read.
    Idle,
}

/// When `=` tells whether a column has the old value.
#[derive(Clone, Copy, PartialEq)]
pub enum Equality {
    Exact,
    /// It ignores spelling, as in 1.0 and 1.00, which will do unless the whole row is the key.
    ByValue,
    /// There is none, or it ignores real differences, so the texts are compared.
    Unusable,
}

pub struct PgColumn {
    /// Quoted.
    pub name: String,
    /// The base type with no length. A cast to it never cuts a value; the column's own limit then
    /// raises an error.
    pub plain_type: String,
    /// The base type with its precision, which rounds an old value as the stored one was rounded.
    pub stored_type: String,
    pub binary: Option<Form>,
    pub equality: Equality,
    /// The equality operator that the column's unique index supports.
    pub operator: String,
}

pub struct PgTable {
    pub shared: Arc<TargetTable>,
    pub oid: String,
    /// Changes with any change to a column; see `UNCHANGED`.
    pub version: u64,
    /// Qualified and quoted.
    pub name: String,
    /// The same for UPDATE, DELETE and SELECT, which must leave inheriting tables alone.
    pub only: String,
    pub columns: Vec<PgColumn>,
    pub unchecked_keys: Vec<UncheckedKey>,
}

/// A deferrable unique constraint that the server will not check.
pub struct UncheckedKey {
    pub columns: Vec<usize>,
    pub has_distinct_nulls: bool,
}

/// Selects a row if the tables of these names still have this sum of versions.
pub const UNCHANGED: &str = "SELECT FROM pg_attribute WHERE attrelid = ANY ($1::regclass[]::oid[]) AND attnum > 0 \
                             HAVING coalesce(sum(xmin::text::int8), 0) = $2";

/// Selects a row if some index, constraint or default calls a function whose text may have unqualified names.
pub const CALLS_FUNCTIONS: &str = "
    SELECT FROM pg_depend JOIN pg_proc p ON p.oid = refobjid
    WHERE refclassid = 'pg_proc'::regclass AND refobjid >= 16384 AND classid = ANY ('{pg_class,pg_constraint,pg_attrdef}'::regclass[]::oid[])
        AND proconfig IS NULL AND probin IS NULL AND prosqlbody IS NULL LIMIT 1";

/// `OFFSET 0` keeps the planner from reading all of `pg_type`, which has two rows for each table.
pub const COLUMNS: &str = "
    WITH RECURSIVE typed (attnum, type, modifier) AS (
        SELECT attnum, atttypid, atttypmod FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL
        SELECT attnum, typbasetype, greatest(modifier, typtypmod) FROM typed, LATERAL (SELECT * FROM pg_type WHERE oid = type OFFSET 0) y WHERE typtype = 'd')
    SELECT attnum, attname, CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname END, format_type(type, -1),
        format_type(type, CASE WHEN ARRAY[type, typelem] && '{bpchar,varchar,bit,varbit}'::regtype[]::oid[] THEN -1 ELSE modifier END),
        attgenerated <> '', attidentity = 'a', attnotnull, coalesce(collisdeterministic, true), modifier
    FROM typed JOIN LATERAL (SELECT * FROM pg_type WHERE oid = type OFFSET 0) y ON typtype <> 'd' JOIN pg_attribute a USING (attnum)
    LEFT JOIN pg_collation l ON l.oid = attcollation WHERE attrelid = $1 ORDER BY attnum";

/// Unique and exclusion indexes of the table and its partitions, best key first, with the names of
/// their key columns, those columns' equality operators, every column that they depend on, and
/// whether NULLs differ in a deferrable one.
const INDEXES: &str = "
    SELECT i.indrelid = $1 AND i.indisunique AND i.indisvalid AND i.indexprs IS NULL AND i.indpred IS NULL AND NOT i.indisexclusion,
        i.indimmediate, i.indisprimary,
        (SELECT json_agg(json_build_array(attname, coalesce((
                SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname)
                FROM pg_opclass c JOIN pg_amop m ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
                JOIN pg_operator o ON o.oid = amopopr WHERE c.oid = i.indclass[place::int - 1] AND NOT i.indisexclusion), '=')) ORDER BY place)
            FROM unnest(i.indkey) WITH ORDINALITY k (attnum, place) JOIN pg_attribute USING (attnum)
            WHERE attrelid = i.indrelid AND place <= i.indnkeyatts),
        (SELECT json_agg(attname) FROM pg_attribute WHERE attrelid = i.indrelid AND (attnum = ANY (i.indkey) OR attnum IN (
            SELECT refobjsubid FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = i.indexrelid AND refobjid = i.indrelid))),
        i.indimmediate OR pg_get_indexdef(i.indexrelid) NOT LIKE '%NULLS NOT DISTINCT%'
    FROM pg_index i WHERE (i.indisunique OR i.indisexclusion) AND i.indrelid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid)
    ORDER BY i.indisprimary DESC, i.indexrelid::regclass::text";

/// Whether anything fires in this session, and the name of a user trigger or cascade that does.
const TRIGGERS: &str = "
    WITH tree AS (SELECT ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid AS relids), firing AS (
        SELECT tgname, tgenabled, NOT tgisinternal OR tgfoid::regproc::text ~ 'RI_FKey_(cascade|set)' AS acts
        FROM pg_trigger, tree WHERE tgrelid = ANY (relids) AND tgfoid <> 'unique_key_recheck'::regproc AND tgname <> 'redotrail_stamp'
        UNION ALL SELECT rulename, ev_enabled, true FROM pg_rewrite, tree WHERE ev_class = ANY (relids))
    SELECT count(*) > 0, min(tgname::text) FILTER (WHERE acts AND tgenabled = 'O') FROM firing
    WHERE tgenabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\")";

pub fn describe(
    connection: &mut Connection,
    greeting: &Greeting,
    name: &TableName,
    handle: usize,
    triggers: Triggers,
) -> Result<PgTable> {
    let (sql_name, user) = (qualified(name), quote(&greeting.user));
    let found = first(connection.query_often(
        "SELECT c.oid, c.relkind = 'p', has_schema_privilege(n.oid, 'USAGE'), has_any_column_privilege(c.oid, 'INSERT'), \
             (SELECT coalesce(sum(xmin::text::int8), 0) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0), \
         to_json(ARRAY(SELECT json_build_object('schema', m.nspname, 'table', p.relname) FROM pg_partition_tree(c.oid) \
             JOIN pg_class p ON p.oid = relid JOIN pg_namespace m ON m.oid = p.relnamespace WHERE level > 0)) \
         FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname = $1 AND c.relname = $2",
        &[&name.schema, &name.table],
    )?)?;
    ensure!(
        found.is(2),
        "{name} cannot be reached. Run: GRANT USAGE ON SCHEMA {} TO {user};",
        quote(&name.schema)
    );
    ensure!(
        found.is(3) || triggers == Triggers::Idle,
        "{name} cannot be written. Run: {}",
        grant(name, greeting)
    );
    let oid = found.text(0).to_owned();

    let firing = first(connection.query_often(TRIGGERS, &[&oid])?)?;
    if let (Triggers::Unavoidable, Some(trigger)) = (triggers, firing.optional(1)) {
        let fix = allow_suppressing(greeting);
        bail!(
            "{name} has a trigger or cascade ({trigger}) that would fire a second time. To suppress it, run as a \
             superuser: {fix} To let it fire in a replicat (a LOAD cannot), add DBOPTIONS NOSUPPRESSTRIGGERS"
        );
    }

    let rows = connection.query_often(COLUMNS, &[&oid])?;
    let kind = |row: &Record| row.optional(2).map_or(Kind::Other, kind_of);
    let mut shared = TargetTable {
        handle,
        name: name.clone(),
        columns: rows
            .iter()
            .map(|row| Slot {
                is_blob: false,
                name: row.text(1).to_owned(),
                accepts: Accepts::Text(kind(row)),
                generated: row.is(5),
            })
            .collect(),
        key: Vec::new(),
        key_is_unique: false,
        unique_keys: Vec::new(),
        fixed_columns: (0..rows.len()).filter(|column| rows[*column].is(6)).collect(),
        unfed_columns: Vec::new(),
        is_watched: firing.is(0),
        partitions: serde_json::from_str(found.text(5))?,
    };
    let column = |row: &Record| PgColumn {
        name: quote(row.text(1)),
        plain_type: row.text(3).to_owned(),
        stored_type: row.text(4).to_owned(),
        binary: row.optional(2).and_then(Form::of),
        equality: match kind(row) {
            _ if !row.is(8) => Equality::Unusable,
            Kind::Float | Kind::Decimal => Equality::ByValue,
            Kind::Json | Kind::Other => Equality::Unusable,
            _ => Equality::Exact,
        },
        operator: "=".into(),
    };
    let mut columns: Vec<PgColumn> = rows.iter().map(column).collect();

    let mut unchecked_keys = Vec::new();
    let place = |name: &str| rows.iter().position(|row| row.text(1) == name);
    for index in connection.query_often(INDEXES, &[&oid])? {
        let (is_plain, is_immediate, is_primary) = (index.is(0), index.is(1), index.is(2));
        let parts: Vec<(String, String)> = serde_json::from_str(index.optional(3).unwrap_or("[]"))?;
        let key: Vec<usize> = parts.iter().filter_map(|(name, _)| place(name)).collect();
        if is_immediate {
            let depends_on: Vec<String> = serde_json::from_str(index.optional(4).unwrap_or("[]"))?;
            let mut columns: Vec<usize> = depends_on.iter().filter_map(|name| place(name)).collect();
            // Any column may have a say in one that is generated.
            if columns.iter().any(|column| rows[*column].is(5)) {
                columns = (0..rows.len()).collect();
            }
            // Each partition has its own index.
            if !shared.unique_keys.contains(&columns) {
                shared.unique_keys.push(columns);
            }
        }
        if !is_plain {
            continue;
        }
        key.iter().zip(parts).for_each(|(column, (_, operator))| columns[*column].operator = operator);
        // An index may name a column twice.
        let key = Vec::from_iter(
            key.iter().enumerate().filter(|(at, own)| !key[..*at].contains(own)).map(|(_, own)| *own),
        );
        let is_usable = key.iter().all(|column| !rows[*column].is(5) && (is_primary || rows[*column].is(7)));
        if is_usable && !shared.key_is_unique && (is_immediate || shared.key.is_empty()) {
            (shared.key, shared.key_is_unique) = (key.clone(), is_immediate);
        }
        if !is_immediate && triggers == Triggers::Suppressed {
            unchecked_keys.push(UncheckedKey { columns: key, has_distinct_nulls: index.is(5) });
        }
    }
    let only = if found.is(1) { sql_name.clone() } else { format!("ONLY {sql_name}") };
    Ok(PgTable {
        shared: Arc::new(shared),
        oid,
        version: found.number(4)?,
        name: sql_name,
        only,
        columns,
        unchecked_keys,
    })
}

pub fn allow_suppressing(greeting: &Greeting) -> String {
    let user = quote(&greeting.user);
    match greeting.version >= 150_000 {
        true => format!("GRANT SET ON PARAMETER session_replication_role TO {user};"),
        false => format!("ALTER ROLE {user} SET session_replication_role = replica;"),
    }
}

pub fn grant(table: &TableName, greeting: &Greeting) -> String {
    format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON {} TO {};",
        qualified(table),
        quote(&greeting.user)
    )
}
