"""The web pages of `tracemill view`. Its queries, plots and rendering of a message are those of `explore`.

server.py listens and decides who is let in. pages.py and conversation.py gather what each of templates/ shows, from the
build that folder.py holds open. review.py keeps the verdicts. static/ has the style sheet and the one script.
"""
