"""Methods included for teaching: Jordan's network, RTRL and scheduled sampling."""
