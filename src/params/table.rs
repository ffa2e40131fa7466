//! Every parameter, once. Parsing, HELP, completion and the manual all read this table.

use std::time::Duration;

use super::syntax::{Args, BARE, OPERAND, Opt, Syntax, Takes, flag, opt, refused};
use super::{Mistake, Settings, ddl};
use crate::home::ProgramKind::{self, Extract, Manager, Replicat};
use crate::lcr::Op;

pub struct Parameter {
    /// One name, or several separated by spaces that are treated alike.
    pub names: &'static str,
    pub files: &'static [ProgramKind],
    pub class: Class,
    /// What it does, why it has no effect, or what to do instead.
    pub text: &'static str,
}

pub enum Class {
    Works(Syntax, Apply),
    /// Accepted with a notice, because it cannot change what reaches the target.
    NoEffect,
    Refused,
}

type Apply = fn(&mut Settings, &Args) -> Result<(), Mistake>;

impl Parameter {
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split_whitespace()
    }

    /// The parameter called `word` in a file of this kind, or else in any file.
    pub fn find(word: &str, kind: Option<ProgramKind>) -> Option<&'static Self> {
        let named =
            || PARAMETERS.iter().filter(|entry| entry.names().any(|name| name.eq_ignore_ascii_case(word)));
        named().find(|entry| kind.is_some_and(|kind| entry.files.contains(&kind))).or_else(|| named().next())
    }
}

const fn works(
    names: &'static str,
    files: &'static [ProgramKind],
    syntax: Syntax,
    text: &'static str,
    apply: Apply,
) -> Parameter {
    Parameter { names, files, class: Class::Works(syntax, apply), text }
}

const fn no_effect(names: &'static str, files: &'static [ProgramKind], text: &'static str) -> Parameter {
    Parameter { names, files, class: Class::NoEffect, text }
}

const fn unsupported(names: &'static str, files: &'static [ProgramKind], text: &'static str) -> Parameter {
    Parameter { names, files, class: Class::Refused, text }
}

const GROUPS: &[ProgramKind] = &[Extract, Replicat];
const EVERY_FILE: &[ProgramKind] = &[Manager, Extract, Replicat];
const COUNT: Takes = Takes::Number(0, 1_000_000);
const LOGIN: Syntax = Syntax::of(Takes::Text("database")).with(&[LOGIN_OPTIONS]);
const NO_FILTERS: &str = "this version replicates whole rows unchanged";
const NO_CONFLICT_RULES: &str =
    "a conflict or an error always stops the replicat; mend the target and START it again";

pub const LOGIN_OPTIONS: &[Opt] = &[
    opt("USERID", Takes::Text("user"), "The user to log in as."),
    opt("PASSWORD", Takes::Text("password"), "The user's password."),
    opt("USERIDALIAS", Takes::Text("alias"), "Take the login from the credential store."),
    opt("DOMAIN", Takes::Text("domain"), "The alias's domain."),
];

const WHICH_GROUPS: &[Opt] = &[
    opt("ER", Takes::Groups, "Extracts and replicats that match."),
    opt("EXTRACT", Takes::Groups, "Extracts that match."),
    opt("REPLICAT", Takes::Groups, "Replicats that match."),
];

const RESTART_OPTIONS: &[Opt] = &[
    opt("RETRIES", COUNT, "Restarts before giving up; 2 by default."),
    opt("WAITSECONDS", COUNT, "The pause before each restart."),
    opt("WAITMINUTES", COUNT, "The same in minutes; 2 by default."),
    opt("RESETSECONDS", COUNT, "The time after which retries are counted afresh."),
    opt("RESETMINUTES", COUNT, "The same in minutes; 120 by default."),
];

const PURGE_OPTIONS: &[Opt] = &[
    flag("USECHECKPOINTS", "Keep what any reader still needs. Always so."),
    opt("MINKEEPFILES", Takes::Number(1, 1_000_000), "Keep this many files, counting the one being written."),
    opt("MINKEEPMINUTES", COUNT, "Keep files written within this time."),
    opt("MINKEEPHOURS", COUNT, "The same in hours."),
    opt("MINKEEPDAYS", COUNT, "The same in days."),
    opt("FREQUENCYMINUTES", COUNT, "No effect."),
    opt("FREQUENCYHOURS", COUNT, "No effect."),
    refused(
        "NOUSECHECKPOINTS",
        "it would purge changes that are not applied yet; DELETE the reader that holds them",
    ),
];

const RESHAPING: &[Opt] = &[
    refused("COLS", "list the other columns in COLSEXCEPT on the MAP"),
    refused("WHERE", NO_FILTERS),
    refused("FILTER", NO_FILTERS),
    refused("SUBSET", NO_FILTERS),
    refused("TOKENS", NO_FILTERS),
    refused("SQLEXEC", "use a trigger on the target, with DBOPTIONS NOSUPPRESSTRIGGERS"),
    refused("EVENTACTIONS", "use WAIT REPLICAT in a script"),
];

const TABLE_OPTIONS: &[Opt] = &[
    refused("TARGET", "put it on the replicat's MAP"),
    refused("COLMAP", NO_FILTERS),
    refused("KEYCOLS", "put it on the replicat's MAP"),
    refused("COLSEXCEPT", "put it on the replicat's MAP"),
];

const MAP_OPTIONS: &[Opt] = &[
    opt("TARGET", Takes::Table, "The target table; `*` stands for that part of the source's name. Required."),
    opt("KEYCOLS", Takes::Columns, "Find rows by these columns instead of the target's key."),
    opt("COLSEXCEPT", Takes::Columns, "Leave these source columns out."),
    opt("COLMAP", Takes::Parenthesized("(USEDEFAULTS)"), "Map columns by name. Always so."),
    flag(
        "REPLACEBADVALUES",
        "A date or number that the target's engine does not have becomes NULL, and such a character U+FFFD, instead of stopping the group.",
    ),
    refused("COMPARECOLS", "every logged column is compared"),
    refused("RESOLVECONFLICT", NO_CONFLICT_RULES),
    refused("HANDLECOLLISIONS", NO_CONFLICT_RULES),
    refused("REPERROR", NO_CONFLICT_RULES),
];

const DATABASE_OPTIONS: &[Opt] = &[
    flag(
        "SUPPRESSTRIGGERS",
        "Target triggers and cascades do not fire, since the source ran them. The default.",
    ),
    flag("NOSUPPRESSTRIGGERS", "They fire, and foreign keys are checked."),
    flag("DEFERREFCONST", "No effect: constraints that can be deferred always are."),
];

const TRAIL_OPTIONS: &[Opt] =
    &[flag("FORMAT", "No effect."), opt("RELEASE", Takes::Text("version"), "No effect.")];

/// The two switches for one operation.
macro_rules! switch {
    (get $name:literal, $op:ident) => {
        works(
            $name,
            GROUPS,
            BARE,
            "Undoes the matching IGNORE for later TABLE and MAP statements. The default.",
            |s, _| s.switch(Op::$op, true),
        )
    };
    (ignore $name:literal, $op:ident) => {
        works(
            $name,
            GROUPS,
            BARE,
            "Leaves this operation out of later TABLE and MAP statements; STATS counts it.",
            |s, _| s.switch(Op::$op, false),
        )
    };
}

#[rustfmt::skip]
pub static PARAMETERS: &[Parameter] = &[
    works("AUTOSTART", &[Manager], BARE.with(&[WHICH_GROUPS]),
        "Starts these groups when the manager starts.", Settings::add_autostart),
    works("AUTORESTART", &[Manager], BARE.with(&[WHICH_GROUPS, RESTART_OPTIONS]),
        "Starts these groups again after an abend, but not after STOP or KILL. The last line that matches wins.",
        Settings::add_autorestart),
    works("PURGEOLDEXTRACTS", &[Manager], Syntax::of(Takes::Text("trail")).with(&[PURGE_OPTIONS]),
        "Deletes the files of these trails once every reader is durably past them. A trail with no reader is left alone.",
        Settings::add_purge),

    works("EXTRACT", &[Extract], Syntax::of(Takes::Groups), "Names the extract.", Settings::name_group),
    works("REPLICAT", &[Replicat], Syntax::of(Takes::Groups), "Names the replicat.", Settings::name_group),
    works("SOURCEDB", &[Extract], LOGIN,
        "The source: a URL such as postgres://user@host/db, mysql://user@host/db, binlog:FOLDER or sqlite:PATH, or db@host:port.",
        |s, args| s.login.add(args, "SOURCEDB")),
    works("TARGETDB", &[Replicat], LOGIN, "The target, in the same forms as SOURCEDB.",
        |s, args| s.login.add(args, "TARGETDB")),
    works("USERID", GROUPS, Syntax::of(Takes::Text("user")).with(&[LOGIN_OPTIONS]),
        "The user. Alone, it logs in to the connection in redotrail.toml, or else by the PG variables.",
        |s, args| s.login.add(args, "USERID")),
    works("USERIDALIAS", GROUPS, Syntax::of(Takes::Text("alias")).with(&[LOGIN_OPTIONS]),
        "Takes the login, and the database if it has one, from the credential store.",
        |s, args| s.login.add(args, "USERIDALIAS")),
    works("SETENV", GROUPS, Syntax::of(Takes::Assignment),
        "Sets a PG variable, such as PGDATABASE, for this group's connections.", Settings::set_variable),
    works("EXTTRAIL", &[Extract], Syntax::of(Takes::Text("trail")).with(&[TRAIL_OPTIONS]),
        "The trail for the TABLE statements that follow. Repeat it to write several trails.", Settings::add_trail),
    works("TABLE", &[Extract], Syntax::of(Takes::Table).with(&[TABLE_OPTIONS, RESHAPING]),
        "Captures these tables. A wildcard also takes tables created later. Ends with a semicolon.",
        |s, args| s.add_rule(args, false)),
    works("MAP", &[Replicat], Syntax::of(Takes::Table).with(&[MAP_OPTIONS, RESHAPING]),
        "Applies these source tables to target tables, column by name. Ends with a semicolon.",
        |s, args| s.add_rule(args, true)),
    works("TABLEEXCLUDE", &[Extract], Syntax::of(Takes::Table),
        "Leaves these tables out of every TABLE statement.", Settings::exclude),
    works("MAPEXCLUDE", &[Replicat], Syntax::of(Takes::Table),
        "Leaves these source tables out of every MAP statement.", Settings::exclude),
    works("SCHEMAEXCLUDE", GROUPS, Syntax::of(Takes::Schema), "Leaves out all tables of these schemas.", Settings::exclude),
    works("DDL", GROUPS, BARE.with(&[ddl::CLAUSES]),
        "Replicates schema changes; alone, it means INCLUDE MAPPED. A replicat with no DDL statement applies those of its mapped tables that the trail has.",
        Settings::set_ddl),
    works("DDLERROR", &[Replicat], Syntax::of(Takes::Text("DEFAULT|SQLSTATE")).with(&[ddl::RESPONSES, ddl::CLAUSES]),
        "What to do when the target refuses a schema change. A line that names the error wins over DEFAULT.", Settings::add_ddl_error),
    works("SEQUENCE", &[Extract], Syntax::of(Takes::Table),
        "Keeps these sequences moving on the target, beside those that captured tables use or TABLE matches. Ends with a semicolon.",
        |s, args| { s.sequences.extend(args.table(OPERAND).cloned()); Ok(()) }),
    works("SOURCEISTABLE", &[Extract], BARE, "The extract writes the rows that its tables hold, and then stops.",
        |s, _| { s.source_is_table = true; Ok(()) }),
    switch!(ignore "IGNOREINSERTS", Insert), switch!(ignore "IGNOREUPDATES", Update),
    switch!(ignore "IGNOREDELETES", Delete), switch!(ignore "IGNORETRUNCATES", Truncate),
    switch!(get "GETINSERTS", Insert), switch!(get "GETUPDATES", Update),
    switch!(get "GETDELETES", Delete), switch!(get "GETTRUNCATES", Truncate),
    works("CHECKPOINTSECS", GROUPS, Syntax::of(Takes::Number(1, 3600)),
        "How often an idle group renews its checkpoint file; 10 by default. A busy one does so every second or sooner.",
        |s, args| { s.checkpoint_interval = args.number(OPERAND).map(Duration::from_secs); Ok(()) }),
    works("GROUPTRANSOPS", &[Replicat], Syntax::of(Takes::Number(1, 10_000_000)),
        "Gathers whole source transactions into one target transaction until it has this many changes or the trail is dry; 20000 by default.",
        |s, args| { s.batch_changes = args.number(OPERAND).map(|changes| changes as usize); Ok(()) }),
    works("BATCHSQL", &[Replicat], Syntax::optional(Takes::Rest("tuning")),
        "Applies batches as a few set-based statements. The default; its tuning options have no effect.",
        |s, args| {
            s.row_by_row = false;
            s.notices.extend(args.has(OPERAND).then(|| "the options of BATCHSQL have no effect: see GROUPTRANSOPS".into()));
            Ok(())
        }),
    works("NOBATCHSQL", &[Replicat], BARE, "Applies one row at a time and one source transaction at a time.",
        |s, _| { s.row_by_row = true; Ok(()) }),
    works("DBOPTIONS", &[Replicat], BARE.with(&[DATABASE_OPTIONS]), "How the target treats applied rows.",
        Settings::set_database_options),
    works("COMMENT", EVERY_FILE, Syntax::optional(Takes::Rest("text")), "A comment, like `--`.", |_, _| Ok(())),

    no_effect("PORT DYNAMICPORTLIST ACCESSRULE", &[Manager], "the manager opens no network port in this version"),
    no_effect("CHECKMINUTES STARTUPVALIDATIONDELAY STARTUPVALIDATIONDELAYCSECS", &[Manager],
        "the manager sees starts, ends and finished trail files within seconds"),
    no_effect("LAGREPORTMINUTES LAGREPORTHOURS LAGINFOSECONDS LAGINFOMINUTES LAGINFOHOURS LAGCRITICALSECONDS \
        LAGCRITICALMINUTES LAGCRITICALHOURS", &[Manager], "lag is not logged; read it with INFO ALL or LAG"),
    no_effect("SOURCEDEFS ASSUMETARGETDEFS DYNAMICRESOLUTION NODYNAMICRESOLUTION WILDCARDRESOLVE", GROUPS,
        "trails describe their own tables, and names are resolved when first met"),
    no_effect("LOGALLSUPCOLS GETUPDATEBEFORES UPDATERECORDFORMAT COMPRESSUPDATES NOCOMPRESSUPDATES COMPRESSDELETES \
        NOCOMPRESSDELETES", GROUPS, "a change carries every value that the source logs; see ADD TRANDATA"),
    no_effect("EOFDELAY EOFDELAYCSECS FLUSHSECS FLUSHCSECS", GROUPS, "changes are passed on at once, with no timer"),
    no_effect("REPORT REPORTCOUNT REPORTROLLOVER STATOPTIONS", GROUPS,
        "statistics go to the report at a stop and on SEND REPORT; see STATS"),
    no_effect("DISCARDFILE NODISCARDFILE DISCARDROLLOVER MAXDISCARDRECS", GROUPS, "no change is ever discarded"),
    no_effect("CACHEMGR WARNLONGTRANS", &[Extract], "the source holds a transaction until it commits"),
    no_effect("MAXTRANSOPS", &[Replicat], "a source transaction of any size is applied whole, in bounded memory"),
    no_effect("ALLOWNOOPUPDATES APPLYNOOPUPDATES", &[Replicat], "an update that changes nothing is applied like any other"),
    no_effect("NOHANDLECOLLISIONS", &[Replicat], "collisions always stop the replicat"),
    no_effect("DDLOPTIONS", GROUPS, "every schema change is logged, and new tables log all their columns"),
    no_effect("GETAPPLOPS", &[Extract], "applications' changes are always captured"),

    unsupported("RMTHOST RMTTRAIL RMTFILE RMTTASK PASSTHRU", &[Extract],
        "trails stay in their home; use EXTTRAIL, and give the replicat the remote database as its TARGETDB"),
    unsupported("EXTFILE SPECIALRUN", GROUPS, "a SOURCEISTABLE extract writes an EXTTRAIL, which any replicat can read"),
    unsupported("HANDLECOLLISIONS REPERROR INSERTMISSINGUPDATES OVERRIDEDUPS", &[Replicat], NO_CONFLICT_RULES),
    unsupported("INSERTALLRECORDS INSERTUPDATES INSERTDELETES UPDATEDELETES UPDATEINSERTS COLMATCH SQLEXEC CUSEREXIT", GROUPS, NO_FILTERS),
    unsupported("TRANLOGOPTIONS GETREPLICATES IGNOREREPLICATES IGNOREAPPLOPS", &[Extract],
        "capture has no options; choose tables with TABLE and TABLEEXCLUDE"),
    unsupported("BEGIN END DEFERAPPLYINTERVAL", GROUPS, "set a starting point with ADD or ALTER, and stop with STOP"),
    unsupported("ENCRYPTTRAIL DECRYPTTRAIL", GROUPS, "keep dirdat on an encrypted file system"),
    unsupported("SOURCECATALOG", GROUPS, "a group has one database; write names as schema.table"),
    unsupported("MACRO INCLUDE OBEY", EVERY_FILE, "write the statements out in this file"),
    unsupported("PURGEOLDEXTRACTS", GROUPS, "put it in mgr.prm"),
];
