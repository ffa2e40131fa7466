//! What a parameter file means, as typed settings, and how each statement changes them.

use std::time::Duration;

use anyhow::Result;

use super::syntax::{Args, OPERAND};
use super::{DdlClause, DdlError, Identifier, Mistake, NamePattern, Wildcard};
use crate::home::address::Address;
use crate::home::credentials::{self, Credentials};
use crate::home::{GroupName, Home, Program, ProgramKind, settings};
use crate::lcr::Op;

#[derive(Clone, Default)]
pub struct Settings {
    /// The file with its passwords masked, for the report.
    pub echo: String,
    /// What was accepted but has no effect.
    pub notices: Vec<String>,
    pub group: Option<GroupName>,
    pub login: Login,
    /// Each EXTTRAIL as it was written.
    pub trails: Vec<String>,
    pub rules: Vec<Rule>,
    pub excludes: Vec<NamePattern>,
    /// What the IGNORE switches in force leave out of the next rule.
    pub(super) ignored: Vec<Op>,
    /// `None` without a DDL statement.
    pub ddl: Option<Vec<DdlClause>>,
    pub ddl_errors: Vec<DdlError>,
    pub sequences: Vec<NamePattern>,
    pub source_is_table: bool,
    pub checkpoint_interval: Option<Duration>,
    pub batch_changes: Option<usize>,
    pub row_by_row: bool,
    pub fire_triggers: bool,
    pub autostart: Vec<GroupPattern>,
    pub autorestart: Vec<Restart>,
    pub purges: Vec<Purge>,
}

/// A TABLE or MAP statement.
#[derive(Debug, Clone)]
pub struct Rule {
    pub source: NamePattern,
    pub target: Option<NamePattern>,
    /// The index in `Settings::trails` of the EXTTRAIL that it follows.
    pub trail: usize,
    pub ignored: Vec<Op>,
    pub key_columns: Vec<Identifier>,
    pub except_columns: Vec<Identifier>,
    pub replaces_bad_values: bool,
}

impl Rule {
    /// Whether its target may hold rows that the source has no more.
    pub fn keeps_history(&self) -> bool {
        self.ignored.iter().any(|op| matches!(op, Op::Delete | Op::Truncate))
    }

    /// Takes every change of these tables as it is.
    pub fn of(source: NamePattern) -> Self {
        Self {
            source,
            target: None,
            trail: 0,
            ignored: Vec::new(),
            key_columns: Vec::new(),
            except_columns: Vec::new(),
            replaces_bad_values: false,
        }
    }
}

#[derive(Debug, Clone)]
pub struct GroupPattern {
    /// `None` is both extracts and replicats.
    pub kind: Option<ProgramKind>,
    pub name: Wildcard,
}

impl GroupPattern {
    pub fn matches(&self, group: &Program) -> bool {
        self.kind.is_none_or(|kind| kind == group.kind) && self.name.matches(group.name())
    }

    fn from_args(args: &Args) -> Result<Self, Mistake> {
        let kinds = [
            ("ER", None),
            ("EXTRACT", Some(ProgramKind::Extract)),
            ("REPLICAT", Some(ProgramKind::Replicat)),
        ];
        let mut given = kinds.into_iter().filter_map(|(word, kind)| Some((kind, args.text(word)?)));
        match (given.next(), given.next()) {
            (Some((kind, name)), None) => Ok(Self { kind, name: Wildcard::unquoted(name) }),
            _ => {
                Err(args.mistake(OPERAND, "name the groups with one of ER, EXTRACT and REPLICAT, as in ER *"))
            }
        }
    }
}

#[derive(Debug, Clone)]
pub struct Restart {
    pub groups: GroupPattern,
    pub retries: u64,
    pub wait: Duration,
    /// The count of retries starts over this long after the first of them.
    pub reset: Duration,
}

#[derive(Debug, Clone)]
pub struct Purge {
    pub trails: String,
    pub keep_files: usize,
    pub keep_time: Duration,
}

/// A connection as a parameter file or DBLOGIN gives it.
#[derive(Clone, Default)]
pub struct Login {
    address: Address,
    alias: Option<String>,
    is_given: bool,
}

impl Login {
    /// Takes the login options of a statement, whose operand stands for the option `operand`.
    pub fn add(&mut self, args: &Args, operand: &str) -> Result<(), Mistake> {
        let name = |option| if option == operand { OPERAND } else { option };
        for option in [name("SOURCEDB"), name("TARGETDB")] {
            if let Some(text) = args.text(option) {
                let address =
                    Address::parse(text).map_err(|error| args.mistake(option, error.to_string()))?;
                self.address = address.or(std::mem::take(&mut self.address));
            }
        }
        let owned = |option| args.text(name(option)).map(str::to_owned);
        self.address.user = owned("USERID").or(self.address.user.take());
        self.address.password = owned("PASSWORD").or(self.address.password.take());
        if let Some(alias) = owned("USERIDALIAS") {
            self.alias = Some(credentials::key(&alias, args.text("DOMAIN")));
        }
        self.is_given = true;
        Ok(())
    }

    /// Fills in what is missing from the credential store and the home's default connection.
    pub fn resolve(&self, home: &Home) -> Result<Address> {
        let mut address = self.address.clone();
        if let Some(alias) = &self.alias {
            address = address.or(Credentials::load(home)?.take(alias)?);
        }
        if address.scheme.is_none() && address.database.is_none() {
            address = address.or(settings::default_connection(home)?.unwrap_or_default());
        }
        Ok(address)
    }
}

type Outcome = Result<(), Mistake>;

/// The sum of the options given, each a count of its own number of seconds.
fn duration(args: &Args, units: &[(&str, u64)]) -> Option<Duration> {
    let given = units.iter().filter_map(|(name, seconds)| Some(args.number(name)? * seconds));
    given.reduce(|a, b| a + b).map(Duration::from_secs)
}

impl Settings {
    /// An extract's TABLE statements for one trail, given by its `Home::trail_name`.
    pub fn rules_of_trail(&self, home: &Home, trail: &str) -> Vec<Rule> {
        self.rules.iter().filter(|rule| home.trail_name(&self.trails[rule.trail]) == trail).cloned().collect()
    }

    pub(super) fn name_group(&mut self, args: &Args) -> Outcome {
        let name =
            GroupName::try_from(args.operand().to_owned()).map_err(|why| args.mistake(OPERAND, why))?;
        match self.group.replace(name) {
            Some(_) => Err(args.mistake(OPERAND, "a parameter file describes one group")),
            None => Ok(()),
        }
    }

    pub(super) fn set_variable(&mut self, args: &Args) -> Outcome {
        match args.assignment() {
            Some((name, value)) if name.starts_with("PG") => {
                self.login.address.environment.insert(name.to_owned(), value.to_owned());
            }
            Some((name, _)) => {
                self.notices.push(format!("SETENV {name} has no effect: only PG variables are read"))
            }
            None => {}
        }
        Ok(())
    }

    pub(super) fn add_trail(&mut self, args: &Args) -> Outcome {
        if args.has("FORMAT") || args.has("RELEASE") {
            self.notices.push("FORMAT RELEASE has no effect: trails have one format".into());
        }
        self.trails.push(args.operand().to_owned());
        Ok(())
    }

    pub(super) fn add_rule(&mut self, args: &Args, needs_target: bool) -> Outcome {
        let target = args.table("TARGET").cloned();
        if needs_target && target.is_none() {
            return Err(args.mistake(OPERAND, "MAP needs a target, as in MAP public.*, TARGET main.*;"));
        }
        if target
            .iter()
            .flat_map(|name| name.schema.iter().chain([&name.table]))
            .any(Wildcard::has_single_wildcard)
        {
            return Err(args.mistake("TARGET", "a target may hold *, but not ?"));
        }
        self.rules.extend(args.table(OPERAND).map(|source| Rule {
            source: source.clone(),
            target,
            trail: self.trails.len().saturating_sub(1),
            ignored: self.ignored.clone(),
            key_columns: args.columns("KEYCOLS").to_vec(),
            except_columns: args.columns("COLSEXCEPT").to_vec(),
            replaces_bad_values: args.has("REPLACEBADVALUES"),
        }));
        Ok(())
    }

    pub(super) fn exclude(&mut self, args: &Args) -> Outcome {
        self.excludes.extend(args.table(OPERAND).cloned());
        Ok(())
    }

    pub(super) fn switch(&mut self, op: Op, wanted: bool) -> Outcome {
        self.ignored.retain(|ignored| *ignored != op);
        self.ignored.extend((!wanted).then_some(op));
        Ok(())
    }

    pub(super) fn set_database_options(&mut self, args: &Args) -> Outcome {
        if args.given().next().is_none() {
            return Err(args.mistake(OPERAND, "DBOPTIONS needs an option, such as NOSUPPRESSTRIGGERS"));
        }
        for option in args.given() {
            match option {
                "DEFERREFCONST" => {
                    self.notices.push("DEFERREFCONST has no effect: constraints are always deferred".into())
                }
                _ => self.fire_triggers = option == "NOSUPPRESSTRIGGERS",
            }
        }
        Ok(())
    }

    pub(super) fn add_autostart(&mut self, args: &Args) -> Outcome {
        self.autostart.push(GroupPattern::from_args(args)?);
        Ok(())
    }

    pub(super) fn add_autorestart(&mut self, args: &Args) -> Outcome {
        self.autorestart.push(Restart {
            groups: GroupPattern::from_args(args)?,
            retries: args.number("RETRIES").unwrap_or(2),
            wait: duration(args, &[("WAITSECONDS", 1), ("WAITMINUTES", 60)])
                .unwrap_or(Duration::from_secs(2 * 60)),
            reset: duration(args, &[("RESETSECONDS", 1), ("RESETMINUTES", 60)])
                .unwrap_or(Duration::from_secs(120 * 60)),
        });
        Ok(())
    }

    pub(super) fn add_purge(&mut self, args: &Args) -> Outcome {
        if args.has("FREQUENCYMINUTES") || args.has("FREQUENCYHOURS") {
            self.notices.push("a purge FREQUENCY has no effect: files are purged within seconds".into());
        }
        let units = [("MINKEEPMINUTES", 60), ("MINKEEPHOURS", 3600), ("MINKEEPDAYS", 86_400)];
        self.purges.push(Purge {
            trails: args.operand().to_owned(),
            keep_files: args.number("MINKEEPFILES").unwrap_or(1) as usize,
            keep_time: duration(args, &units).unwrap_or_default(),
        });
        Ok(())
    }

    /// What a complete file of this kind still lacks.
    pub(super) fn omissions(&self, kind: ProgramKind) -> Vec<&'static str> {
        let (unnamed, no_login, no_rules) =
            (self.group.is_none(), !self.login.is_given, self.rules.is_empty());
        let checks: &[_] = match kind {
            ProgramKind::Manager => &[],
            ProgramKind::Extract => &[
                (unnamed, "the file must name its group: EXTRACT name"),
                (no_login, "the source is missing: add SOURCEDB or USERIDALIAS"),
                (self.trails.is_empty(), "the trail is missing: add EXTTRAIL dirdat/aa"),
                (no_rules, "no table is selected: add a line such as TABLE public.*;"),
            ],
            ProgramKind::Replicat => &[
                (unnamed, "the file must name its group: REPLICAT name"),
                (no_login, "the target is missing: add TARGETDB or USERIDALIAS"),
                (no_rules, "no table is mapped: add a line such as MAP public.*, TARGET public.*;"),
            ],
        };
        checks.iter().filter(|(is_missing, _)| *is_missing).map(|(_, message)| *message).collect()
    }
}
