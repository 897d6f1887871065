fn main() -> std::process::ExitCode {
    bmahs_mcp::front::cli::main()
}
