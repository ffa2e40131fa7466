use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::file::parse;
use super::*;
use crate::home::ProgramKind::{Extract, Manager, Replicat};
use crate::lcr::Op;

fn mistakes(text: &str) -> Vec<(&str, String)> {
    parse(text, Replicat).1.into_iter().map(|mistake| (&text[mistake.span], mistake.message)).collect()
}

#[test]
fn comments_continuations_commas_and_stray_semicolons_are_free() {
    let text = "-- it's a comment\nreplicat Rep1;\nTARGETDB shop@db:5433, &  -- why\n userid app password p;w,d\n\
                IGNOREDELETES\nMAP a.t--c\n  TARGET \"B x\".\"t\"\"q\",keycols(id ,\"K\");;GETDELETES\nmap *, target *;";
    let (settings, mistakes) = parse(text, Replicat);
    assert_eq!(mistakes, []);
    assert_eq!(settings.group.unwrap().as_str(), "REP1");
    let address = settings.login.resolve(&crate::home::Home::at(".".as_ref()).unwrap()).unwrap();
    assert_eq!(
        (address.to_string().as_str(), address.password.as_deref()),
        ("app@db:5433/shop", Some("p;w,d"))
    );
    let [first, second] = &settings.rules[..] else { panic!("two rules") };
    assert_eq!(first.target.as_ref().unwrap().table.fill("").text, "t\"q");
    assert_eq!(first.key_columns, [Identifier::loose("id"), Identifier { text: "K".into(), exact: true }]);
    assert_eq!((&first.ignored[..], &second.ignored[..]), (&[Op::Delete][..], &[][..]));
}

#[test]
fn every_mistake_is_reported_at_its_words() {
    let found = mistakes(
        "REPLICAT r\nTARGTDB x\nGROUPTRANSOPS many\nMAP a.b, TRAGET c.d;\nEXTTRAIL aa\nMAP a.b, TARGET c.d\nMAP e.f, TARGET g.h;",
    );
    let expected = [
        ("TARGTDB", "TARGTDB is not a parameter; did you mean TARGETDB?"),
        ("many", "GROUPTRANSOPS needs a whole number from 1 to 10000000"),
        ("TRAGET", "TRAGET is not an option of MAP; did you mean TARGET?"),
        ("EXTTRAIL", "EXTTRAIL is for EXTRACT, not for REPLICAT"),
        ("MAP", "this MAP statement must end with a semicolon"),
    ];
    assert_eq!(found, expected.map(|(words, message)| (words, message.to_owned())));
}

#[test]
fn what_would_change_data_is_refused_and_what_cannot_gets_a_notice() {
    assert!(mistakes("HANDLECOLLISIONS")[0].1.contains("not supported"));
    assert!(mistakes("MAP a.b, TARGET c.d, WHERE (x = ';');")[0].1.starts_with("WHERE is not supported"));
    let (settings, mistakes) = parse("ASSUMETARGETDEFS\nSETENV (NLS_LANG = \"x\")", Replicat);
    assert_eq!((settings.notices.len(), mistakes.len()), (2, 0));
}

#[test]
fn passwords_are_hidden_in_every_form() {
    for text in [
        "SOURCEDB postgres://app:s3cret@h/db",
        "SOURCEDB 'postgres://app:a s3cret@x@h/db'",
        "SOURCEDB postgres://h/db?password=s3cret",
        "userid a, password s3cret",
        "USERID a, PASSWROD s3cret",
        "USERID a PASSWORD &\n  'it''s s3cret'",
        "SETENV (PGPASSWORD = \"s3cret\")",
    ] {
        assert!(!secrets::mask(text).contains("s3cret"), "{text}");
        assert_eq!(secrets::blank_out(text).len(), text.len());
    }
}

#[test]
fn wildcards_ignore_case_outside_quotes() {
    let matches = |pattern, name| Wildcard::parse(&mut Scanner::new(pattern)).unwrap().matches(name);
    assert!(
        matches("ord*s_?", "ORDERS_ITEMS_1") && matches("Ärger", "ärger") && matches("\"My \"*", "My table")
    );
    assert!(!matches("ord*s_?", "orders_12") && !matches("\"Ab\"", "ab") && !matches("\"a*\"", "ab"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(1000) })]

    #[test]
    fn no_text_makes_the_parser_panic_or_hang(
        text in r#"(MAP |TABLE |TARGET |SOURCEDB |USERID |PASSWORD |SETENV |KEYCOLS|AUTORESTART ER |a://|--|[ \n"';,.&()*@:=?a1é\u{a0}]){0,25}"#
    ) {
        for kind in [Manager, Extract, Replicat] {
            for mistake in parse(&text, kind).1 {
                prop_assert!(mistake.render("x.prm", &text).contains("x.prm"));
            }
        }
    }
}
