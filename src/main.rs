fn main() -> std::process::ExitCode {
    redotrail::main()
}
