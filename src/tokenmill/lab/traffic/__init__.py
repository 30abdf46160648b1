"""What a load test sends, and when. Nothing here touches a clock or a socket."""
